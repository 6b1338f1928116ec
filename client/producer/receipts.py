"""What a send gives back."""

from collections.abc import Generator
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from mqcluster.protocol.errors import Error

if TYPE_CHECKING:
    from mqcluster.client.producer.batches import Batch


class Receipt(NamedTuple):
    """Proof that a message is on the disks of a majority."""

    id: str
    topic: str
    broker_group: str
    queue: int
    offset: int | None  # None for a delayed message, which gets its offset when it is released
    due_at: datetime | None
    duplicate: bool  # its `dedup_key` had been used, and this is the receipt of that first send


class Pending:
    """A pipelined send. Await it for the receipt."""

    __slots__ = ("batch", "index")
    batch: "Batch"
    index: int

    @property
    def done(self) -> bool:
        return self.batch.outcome is not None

    @property
    def error(self) -> Error | None:
        """Why it failed, once it is done."""
        return self.batch.outcome if isinstance(self.batch.outcome, Error) else None

    def result(self) -> Receipt:
        """Return the receipt, or raise the error, of a send that is done."""
        return self.batch.receipt(self.index)

    async def wait(self) -> Receipt:
        await self.batch.finished.wait()
        return self.result()

    def __await__(self) -> Generator[Any, None, Receipt]:
        return self.wait().__await__()
