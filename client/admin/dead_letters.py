"""Dead letters as an operator sees them."""

from datetime import datetime
from typing import NamedTuple

from mqcluster.client.message import Message, ReceivedBatch, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.groups import DeadLetterPage
from mqcluster.protocol.util.times import from_epoch_ms


class DeadLetter(NamedTuple):
    """A message that a consumer group has given up on, and why."""

    message: Message  # its `attempt` is the last one
    error: str
    died_at: datetime
    broadcast: str | None  # the broadcast member that it failed in
    rejected: bool = False  # by `message.reject`, and not for lack of retries


class _DeadBatch(ReceivedBatch):
    """The batch that holds one dead letter."""

    def attempt(self, position: int) -> int:
        return super().attempt(position) - 1  # it is stored ready for an attempt that never came


def read_dead_letters(group: BrokerGroup, page: DeadLetterPage, blob: memoryview) -> list[DeadLetter]:
    letters = []
    for letter, payload in split_reply(page.letters, blob):
        header = DeliveredBatch(
            stream=0,
            size_bytes=letter.size_bytes,
            queue=letter.queue,
            first_offset=0,
            messages=1,
            columns_bytes=letter.columns_bytes,
            first_id=letter.id,
            stored_ms=letter.died_ms,
            due_ms=None,
            offsets=None,
        )
        (message,) = _DeadBatch((group.id, group.name), page.topic, header, payload).messages()
        died_at = from_epoch_ms(letter.died_ms)
        letters.append(DeadLetter(message, letter.error, died_at, page.broadcast or None, letter.rejected))
    return letters
