"""The leader's handling of a member's acknowledgements and failures, up to the log."""

from collections.abc import Iterator, Sequence

import trio

from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands_groups import (
    Acknowledge,
    FailedMessage,
    FailMessages,
    MessageCopy,
    QueueRelease,
    StreamAck,
    TrialChange,
)
from mqcluster.cluster.state.offsets import Trial
from mqcluster.cluster.state.subscriptions import Subscription, Subscriptions
from mqcluster.protocol.batch import Origin
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.groups import FENCED, Failure, queue_of
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests import members as requests
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.queues import IndexedBatch, Queues

_COMMAND_BYTES = MIB


def copy_of(messages: Unpacked, index: int, origin: Origin) -> tuple[MessageCopy, bytes]:
    """Return one message as a batch of its own, and its payload."""
    columns_bytes, payload = messages.select([index], [origin])
    return MessageCopy(messages.id_of(index), columns_bytes, len(payload), checksum(payload)), payload


class AckHandlers:
    """Turns what a member reports into commands. A failed message is copied into its command, to be retried."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        queues: Queues,
        subscriptions: Subscriptions,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._queues = queues
        self._subscriptions = subscriptions

    @handles(requests.Acknowledge)
    async def acknowledge(self, request: requests.Acknowledge, exchange: Exchange) -> requests.AcknowledgeReply:
        _check_acknowledge(request)
        results = tuple(await self.fail(request.subscription_id, request.member_id, request.failures, killed=False))
        refused_queues: list[int] = []
        for command in _commands_for(request):
            refused_queues += await self._proposals.execute(command)
        return requests.AcknowledgeReply(results, tuple(dict.fromkeys(refused_queues)))

    async def fail(
        self, subscription_id: int, member_id: str, failures: Sequence[Failure], *, killed: bool
    ) -> list[int]:
        """Return what became of each failure."""
        results: list[int] = []
        items: list[FailedMessage] = []
        payloads: list[bytes] = []
        loaded_batch = None  # failures often share a batch, which is then read once
        for count, failure in enumerate(failures, 1):
            subscription = self._subscriptions.get(subscription_id)
            if subscription is None:
                return [FENCED] * len(failures)
            batch = self._batch_of(subscription, failure)
            copy = None
            if batch is not None and self._leaves_its_queue(subscription, failure):
                if loaded_batch != batch:
                    messages = await self._reader.unpack(batch.extent, batch.columns_bytes, batch.first_id)
                    loaded_batch = batch
                index = failure.position - batch.offset
                origins = messages.columns.origins
                first_offset = failure.position if origins is None else origins[index][0]
                copy, payload = copy_of(messages, index, (first_offset, failure.attempt + 1, killed))
                payloads.append(payload)
                if messages.chunks is not None:  # each copy from a large batch may decode some of it
                    await trio.lowlevel.checkpoint()
            items.append(FailedMessage(failure, copy))
            if count == len(failures) or sum(map(len, payloads)) >= _COMMAND_BYTES:
                command = FailMessages(subscription_id, member_id, killed, items, divides_rows=True)
                results += await self._proposals.execute(command, b"".join(payloads))
                items = []
                payloads = []
        return results

    def _leaves_its_queue(self, subscription: Subscription, failure: Failure) -> bool:
        if failure.rejected or not failure.in_place:
            return True
        return self._subscriptions.settings(subscription.group).is_last(failure.attempt, in_place=True)

    def _batch_of(self, subscription: Subscription, failure: Failure) -> IndexedBatch | None:
        """Return None for a message that retention has dropped, which was therefore acknowledged."""
        place = subscription.place(failure.stream)
        if queue_of(failure.stream) >= subscription.queues or failure.position >= self._queues.end(*place):
            raise ProtocolError("a failure names a message that does not exist")
        batch = next(self._queues.batches(*place, failure.position), None)
        return batch if batch is not None and batch.offset <= failure.position else None


def _commands_for(request: requests.Acknowledge) -> Iterator[Acknowledge]:
    """Yield as many commands as their bound makes necessary. A queue is released only after its acknowledgements.

    Each can be applied twice, so a member whose request is cut short by a failover just sends it again.
    """
    parts: list[StreamAck | TrialChange | QueueRelease] = []
    room = Acknowledge.bound.items
    for part, cost in _parts_of(request):
        if cost > room:
            yield _command_of(request, parts)
            parts = []
            room = Acknowledge.bound.items
        parts.append(part)
        room -= cost
    if parts:
        yield _command_of(request, parts)


def _parts_of(request: requests.Acknowledge) -> Iterator[tuple[StreamAck | TrialChange | QueueRelease, int]]:
    """Yield what a request reports, in parts that each fit in a command, and their costs."""
    most_bounds = 2 * Acknowledge.bound.items
    for stream, epoch, bounds in request.acks:
        for start in range(0, len(bounds), most_bounds):
            some = bounds[start : start + most_bounds]
            yield StreamAck(stream, epoch, some), len(some) // 2
    for queue, epoch, trial in request.trials:
        yield TrialChange(queue, epoch, trial and Trial(*trial)), 1
    for release in request.releases:
        yield QueueRelease(*release), 1


def _command_of(request: requests.Acknowledge, parts: Sequence[object]) -> Acknowledge:
    return Acknowledge(
        request.subscription_id,
        request.member_id,
        [part for part in parts if isinstance(part, StreamAck)],
        [part for part in parts if isinstance(part, TrialChange)],
        [part for part in parts if isinstance(part, QueueRelease)],
        divides_rows=True,
    )


def _check_acknowledge(request: requests.Acknowledge) -> None:
    for ack in request.acks:
        if len(ack.bounds) % 2 or list(ack.bounds) != sorted(ack.bounds):
            raise ProtocolError("a member's acknowledgements are malformed: they must be ranges, in order")
    for update in request.trials:
        if update.trial is not None and queue_of(update.trial.stream) != update.queue:
            raise ProtocolError("a member's trial is malformed: its message is in another queue")
