"""The leader's handling of a member's acknowledgements and failures, up to the log."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, starmap
from operator import lt

import trio

from mqcluster.cluster.leader.sharing.member import GroupMember
from mqcluster.cluster.leader.sharing.share import Share, Shares
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands_groups import (
    Acknowledge,
    FailedMessage,
    FailMessages,
    MessageCopy,
    PurgeDeadLetters,
    StreamAck,
)
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.batch import Origin
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import NotFound, ProtocolError
from mqcluster.protocol.groups import FENCED, SETTLED, Failure, StreamRanges, queue_of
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
        groups: ConsumerGroups,
        shares: Shares,
    ) -> None:
        self._shares = shares
        self._proposals = proposals
        self._reader = reader
        self._queues = queues
        self._subscriptions = groups.subscriptions
        self._dead_letters = groups.dead_letters

    @handles(requests.Acknowledge)
    async def acknowledge(self, request: requests.Acknowledge, exchange: Exchange) -> requests.AcknowledgeReply:
        """A lease ends only when its message's fate has committed, so the next of its key never comes too soon."""
        check_ranges((*request.acks, *request.releases, *request.late_acks))
        found = self._shares.find(request.subscription_id, request.member_id)
        if found is None and self._shares.is_expected(request.subscription_id, request.member_id):
            return requests.AcknowledgeReply(is_postponed=True)
        if found is None or found[1].is_leaving or found[1].entry.session != request.session:
            may_be_dead = await self._commit(request)
            was_late = bool(request.acks or request.late_acks)
            return requests.AcknowledgeReply((FENCED,) * len(request.failures), was_late, wants_successes=may_be_dead)
        share, member = found
        if not (member.is_in_sync and member.speaks_through(exchange.connection, request.session)):
            return requests.AcknowledgeReply(is_postponed=True)
        member.trial = request.trial
        share.release(member, request.releases)
        results = await self._fail_held(share, member, request.failures)
        may_be_dead = await self._commit(request)
        were_held = [share.settle(member, *ack) for ack in request.acks]
        was_late = bool(request.late_acks) or not all(were_held)
        return requests.AcknowledgeReply(results, was_late, wants_successes=may_be_dead)

    async def _commit(self, request: requests.Acknowledge) -> bool:
        """Return whether a message that it acknowledges may have become a dead letter first."""
        await self._withdraw_dead_letters(request.subscription_id, request.successes)
        has_repeats = False
        for command in _commands_for(request.subscription_id, (*request.acks, *request.late_acks)):
            has_repeats |= await self._proposals.execute(command)
        return has_repeats and self._dead_letters.count(request.subscription_id) > 0

    async def _withdraw_dead_letters(self, subscription_id: int, successes: Iterable[int]) -> None:
        """An acknowledged offset proves no success, since a member also acknowledges what its lease passed over."""
        if (subscription := self._subscriptions.get(subscription_id)) is None:
            return
        for message_id in successes:
            if self._dead_letters.find(subscription_id, message_id) is not None:
                with suppress(NotFound):  # the group has been deleted
                    await self._proposals.execute(PurgeDeadLetters(subscription.group, message_id, [subscription_id]))

    async def _fail_held(self, share: Share, member: GroupMember, failures: Sequence[Failure]) -> tuple[int, ...]:
        """Only the member that holds a message can cost it an attempt."""
        held = [each for each in failures if share.table.holds(member.id, each.stream, each.position)]
        results = dict(zip(held, await self.fail(share.subscription.id, member.id, held, killed=False), strict=True))
        for failure, result in results.items():
            if result == SETTLED:
                share.settle(member, failure.stream, failure.epoch, (failure.position, failure.position + 1))
        return tuple([results.get(failure, FENCED) for failure in failures])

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
                command = FailMessages(subscription_id, member_id, killed, items, by_lease=True)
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


def _commands_for(subscription_id: int, acks: Iterable[StreamRanges]) -> Iterator[Acknowledge]:
    """Yield as many commands as their bound makes necessary.

    Each can be applied twice, so a member whose request is cut short by a failover just sends it again.
    """
    parts: list[StreamAck] = []
    most_bounds = room = 2 * Acknowledge.bound.items
    for stream, epoch, bounds in acks:
        for start in range(0, len(bounds), most_bounds):
            some = bounds[start : start + most_bounds]
            if len(some) > room:
                yield Acknowledge(subscription_id, parts)
                parts = []
                room = most_bounds
            parts.append(StreamAck(stream, epoch, some))
            room -= len(some)
    if parts:
        yield Acknowledge(subscription_id, parts)


def check_ranges(named: Iterable[StreamRanges]) -> None:
    for each in named:
        if len(each.bounds) % 2 or not all(starmap(lt, pairwise(each.bounds))):
            raise ProtocolError("a member's messages are malformed: they must be ranges that are apart, in order")
