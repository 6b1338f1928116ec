"""One of kombu's messages, as it is stored in the body of one of ours."""

from datetime import UTC, datetime
from typing import Any

import cbor2
import msgspec


class Envelope(msgspec.Struct):
    """A serialised body with its AMQP headers and properties. It is stored as a CBOR map."""

    body: bytes
    content_type: str | None
    content_encoding: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str = ""
    routing_key: str = ""

    def encode(self) -> bytes:
        return cbor2.dumps(msgspec.structs.asdict(self), timezone=UTC)

    @classmethod
    def decode(cls, stored: bytes) -> "Envelope":
        """Raises `ValueError` for anything that `encode` did not make."""
        try:
            return msgspec.convert(cbor2.loads(stored), cls)
        except (cbor2.CBORError, msgspec.ValidationError) as error:
            raise ValueError(f"it was not sent through Celery or kombu: {error}") from error

    @property
    def task_name(self) -> str | None:
        """None for what is not a task, such as an event or a reply."""
        return self.headers.get("task")

    @property
    def priority(self) -> int:
        return int(self.properties.get("priority") or 0)

    @property
    def eta(self) -> datetime | None:
        """When a task is due. Celery turns `countdown` into this, and takes a time without a zone for UTC."""
        if self.task_name is None or not self.headers.get("eta"):
            return None
        eta = datetime.fromisoformat(self.headers["eta"])
        return eta if eta.tzinfo else eta.replace(tzinfo=UTC)
