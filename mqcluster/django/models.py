"""The outbox's and the inbox's tables. They are those of `mqcluster.outbox`, so either library can use the other's."""

from typing import Any, ClassVar

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper


class JSONTextField(models.TextField):
    """JSON that Python sees as text. `JSONField` would be PostgreSQL's jsonb, which refuses a NUL in a property."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return "json" if connection.vendor == "postgresql" else super().db_type(connection)

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        return f"({sql})::text" if compiler.connection.vendor == "postgresql" else sql, params


class OutboxMessage(models.Model):
    """A message that waits for the relay."""

    id: "models.BigAutoField[int, int]" = models.BigAutoField(primary_key=True)
    topic: "models.CharField[str, str]" = models.CharField(max_length=127)
    body: "models.BinaryField[bytes, bytes]" = models.BinaryField()
    options = JSONTextField()

    objects: ClassVar[models.Manager["OutboxMessage"]] = models.Manager()

    class Meta:
        db_table = "mqcluster_outbox"


class InboxRecord(models.Model):
    """A message that a consumer group has handled."""

    pk = models.CompositePrimaryKey("consumer_group", "topic", "message_key")
    consumer_group: "models.CharField[str, str]" = models.CharField(max_length=127)
    topic: "models.CharField[str, str]" = models.CharField(max_length=127)
    message_key: "models.CharField[str, str]" = models.CharField(max_length=64)
    handled_ms: "models.BigIntegerField[int, int]" = models.BigIntegerField(db_index=True)

    objects: ClassVar[models.Manager["InboxRecord"]] = models.Manager()

    class Meta:
        db_table = "mqcluster_inbox"
