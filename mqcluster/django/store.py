"""The relay's view of the outbox, through one of Django's databases."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django import db
from django.db.models import QuerySet
from django.db.models.functions import Length

from mqcluster.django.models import OutboxMessage
from mqcluster.relaying.relay import SQLITE_MISTAKES
from mqcluster.relaying.rows import Row


class DjangoStore:
    """The `Store` of a relay that is given a database's alias."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._has_connected = False

    def oldest(self, limit: int, except_topics: Collection[str]) -> dict[int, int]:
        with self._messages() as messages:
            return dict(messages.exclude(topic__in=except_topics).values_list("id", Length("body"))[:limit])

    def read(self, row_ids: Sequence[int]) -> list[Row]:
        with self._messages() as messages:
            found = messages.filter(id__in=row_ids)
            # psycopg2 gives a body as a memoryview.
            return [Row(each.id, each.topic, bytes(each.body), each.options) for each in found]

    def delete(self, row_ids: Sequence[int]) -> None:
        with self._messages() as messages:
            messages.filter(id__in=row_ids).delete()

    def transient_cause(self, error: Exception) -> str | None:
        """A database error is transient, unless it shows a mistake in the address, the schema or the grants."""
        is_mistake = (
            isinstance(error, db.ProgrammingError)
            or getattr(error.__cause__, "sqlite_errorname", None) in SQLITE_MISTAKES
        )
        return str(error) if isinstance(error, db.Error) and self._has_connected and not is_mistake else None

    @contextmanager
    def _messages(self) -> Iterator[QuerySet[OutboxMessage]]:
        connection = db.connections[self._alias]
        try:
            connection.ensure_connection()
            self._has_connected = True
            yield OutboxMessage.objects.using(self._alias).order_by("id")
        except db.Error:
            # It may be broken, or after a failover lead to a server that stays read-only.
            if not connection.in_atomic_block:
                connection.close()
            raise
