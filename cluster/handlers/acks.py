"""The leader's handling of a member's acknowledgements and failures, up to the log."""

from collections.abc import Sequence
from types import NoneType
from typing import Any

from mqcluster.cluster.state.commands_groups import (
    Acknowledge,
    FailedMessage,
    FailMessages,
    MessageCopy,
    QueueRelease,
    StreamAck,
    TrialChange,
)
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.offsets import Trial
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.batch import Origin, Unpacked
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.groups import FAILURE, FENCED, MAX_ERROR_CHARS, MAX_FAILURES_PER_REQUEST, Failure, queue_of
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests import check_fields
from mqcluster.replication.node import Node
from mqcluster.storage.queues import IndexedBatch

_COMMAND_BYTES = MIB


def copy_of(messages: Unpacked, index: int, origin: Origin) -> tuple[MessageCopy, bytes]:
    """Return one message as a batch of its own, and its payload."""
    columns_bytes, payload = messages.select([index], [origin])
    return MessageCopy(messages.id_of(index), columns_bytes, len(payload), checksum(payload)), payload


class AckHandlers:
    def __init__(self, node: Node, machine: Machine) -> None:
        self._node, self._queues, self._subscriptions = node, machine.queues, machine.consumer_groups.subscriptions

    async def settle(
        self, subscription_id: int, member_id: str, failures: Any, acks: Any, trials: Any, releases: Any
    ) -> Any:
        """Return what became of each failure, and the queues whose acknowledgements were refused."""
        _check(failures, acks, trials, releases)
        results = await self.fail(subscription_id, member_id, [Failure(*failure) for failure in failures], killed=False)
        if not (acks or trials or releases):
            return results, ()
        command = Acknowledge(
            subscription_id,
            member_id,
            [StreamAck(*ack) for ack in acks],
            [TrialChange(queue, epoch, trial and Trial(*trial)) for queue, epoch, trial in trials],
            [QueueRelease(*release) for release in releases],
        )
        return results, await self._node.execute(command)

    async def fail(
        self, subscription_id: int, member_id: str, failures: Sequence[Failure], *, killed: bool
    ) -> list[int]:
        results: list[int] = []
        items: list[FailedMessage] = []
        payloads: list[bytes] = []
        loaded: tuple[IndexedBatch, Unpacked] | None = None
        for count, failure in enumerate(failures, 1):
            subscription = self._subscriptions.get(subscription_id)
            if subscription is None:
                return [FENCED] * len(failures)
            batch, copy = self._batch_of(subscription, failure), None
            leaves = not failure.in_place or self._subscriptions.settings(subscription.group).is_last(
                failure.attempt, in_place=True
            )
            if leaves and batch is not None:
                if loaded is None or loaded[0] != batch:
                    loaded = batch, await self._node.unpack(batch.extent, batch.columns_bytes, batch.first_id)
                messages, index = loaded[1], failure.position - batch.offset
                origins = messages.columns.origins
                offset = failure.position if origins is None else origins[index][0]
                copy, payload = copy_of(messages, index, (offset, failure.attempt + 1, killed))
                payloads.append(payload)
            items.append(FailedMessage(failure, copy))
            if count == len(failures) or sum(map(len, payloads)) >= _COMMAND_BYTES:
                command = FailMessages(subscription_id, member_id, killed, items)
                results += await self._node.execute(command, b"".join(payloads))
                items, payloads = [], []
        return results

    def _batch_of(self, subscription: Subscription, failure: Failure) -> IndexedBatch | None:
        """Return None for a message that retention has dropped, which was therefore acknowledged."""
        if queue_of(failure.stream) >= subscription.queues or failure.position >= self._queues.end(
            *subscription.place(failure.stream)
        ):
            raise ProtocolError("a failure names a message that does not exist")
        batch = next(self._queues.batches(*subscription.place(failure.stream), failure.position), None)
        return batch if batch is not None and batch.offset <= failure.position else None


def _check(failures: Any, acks: Any, trials: Any, releases: Any) -> None:
    sound = len(failures) <= MAX_FAILURES_PER_REQUEST
    for fields in failures:
        failure = Failure(*check_fields(fields, FAILURE))
        sound &= 0 < failure.attempt < 2**32 and len(failure.error) <= MAX_ERROR_CHARS
    for ack in acks:
        bounds = check_fields(ack, (int, int, tuple))[2]
        sound &= (
            set(map(type, bounds)) == {int}
            and len(bounds) % 2 == 0
            and bounds[0] >= 0
            and (list(bounds) == sorted(bounds))
        )
    for fields in trials:
        queue, _, trial = check_fields(fields, (int, int, (tuple, NoneType)))
        if trial is not None:
            stream, _, attempt, _ = check_fields(trial, (int, int, int, bool))
            sound &= queue_of(stream) == queue and 0 < attempt < 2**32
    for release in releases:
        check_fields(release, (int, int))
    if not sound:
        raise ProtocolError("a member's acknowledgements or failures are malformed")
