"""Dead letters as an operator sees them."""

from datetime import datetime
from typing import Any, NamedTuple

from mqcluster.client.message import Message, ReceivedBatch, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.util.times import from_epoch_ms


class DeadLetter(NamedTuple):
    message: Message  # its `attempt` is the last one
    error: str
    died_at: datetime
    broadcast: str | None  # the broadcast member that it failed in


class _DeadBatch(ReceivedBatch):
    def attempt(self, position: int) -> int:
        return super().attempt(position) - 1  # it is stored ready for an attempt that never came


def read_dead_letters(
    group: BrokerGroup, topic: str, broadcast: str, headers: Any, blob: memoryview
) -> list[DeadLetter]:
    letters = []
    for (message_id, size_bytes, columns_bytes, queue, died_ms, error), payload in split_reply(headers, blob):
        header = (0, size_bytes, queue, 0, 1, columns_bytes, message_id, died_ms, None, None)
        (message,) = _DeadBatch((group.id, group.name), topic, header, payload).messages()
        letters.append(DeadLetter(message, error, from_epoch_ms(died_ms), broadcast or None))
    return letters
