"""Reading many messages at once, without an object for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from mqcluster.client.message import Message

DEFAULT_BATCH_LIMIT = 4096


class _Run(NamedTuple):
    """A message, and the bodies of those that end its stored batch."""

    first: Message
    rest: Sequence[bytes]

    def rest_slots(self) -> Iterator[int]:
        batch = self.first.batch
        return (position - batch.start for position in batch.positions[batch.count - len(self.rest) :])


class MessageBatch:
    """Messages that were received together. It is false if there are none."""

    def __init__(self, available: Iterable[Message], limit: int) -> None:
        self.bodies: list[bytes] = []
        self._runs: list[_Run] = []
        for message in available:
            self._runs.append(_Run(message, message.batch.take_rest()))
            self.bodies.append(message.body)
            self.bodies += self._runs[-1].rest
            if len(self.bodies) >= limit:
                break

    def __len__(self) -> int:
        return len(self.bodies)

    def ack(self) -> None:
        """Acknowledge each message that has not been retried, rejected or released."""
        for run in self._runs:
            run.first.ack()
            if run.rest:
                run.first.ack_from(next(run.rest_slots()))

    def messages(self) -> list[Message]:
        """Make a `Message` for each body, to read its attributes or to settle it alone."""
        return list(chain.from_iterable(map(_messages_of, self._runs)))


def _messages_of(run: _Run) -> Iterator[Message]:
    yield run.first
    for slot, body in zip(run.rest_slots(), run.rest, strict=True):
        message = type(run.first)()
        message.batch = run.first.batch
        message.slot = slot
        message.body = body
        yield message
