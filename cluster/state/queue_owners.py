"""The commands by which 0.1.0 gave each queue to one member. No leader proposes them, but its logs have them."""

from collections.abc import Sequence

from mqcluster.cluster.state.commands_groups import StreamAck
from mqcluster.cluster.state.offsets import Offsets, Ownership, Trial
from mqcluster.cluster.state.subscriptions import Subscription, Subscriptions
from mqcluster.protocol.groups import Failure, queue_of
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.schema import Struct, UInt16, UInt63
from mqcluster.scheduler.state.applying import Bound, Command, applies
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues


class QueueMove(Struct):
    """A queue's new owner."""

    queue: UInt16
    epoch: UInt63  # which this move ends, so that a stale one does nothing
    member_id: str


class AssignQueues(Command[None], tag=9):
    """Give queues new owners."""

    bound = Bound(MAX_QUEUES, "queues")

    subscription_id: UInt63
    moves: Sequence[QueueMove]

    def cost(self) -> int:
        return len(self.moves)


class NoteAbsence(Command[None], tag=19):
    """Note that the leader has not heard from some owners, or that it has again."""

    bound = Bound(MAX_QUEUES, "queues")

    subscription_id: UInt63
    member_ids: Sequence[str]
    absent: bool


class TrialChange(Struct):
    """The message that a member is now handling on its own in a queue, if any."""

    queue: UInt63
    epoch: UInt63
    trial: Trial | None


class QueueRelease(Struct):
    """A queue that its owner hands back."""

    queue: UInt63
    epoch: UInt63


class AcknowledgeAsOwner(Command[tuple[int, ...]], tag=10):
    """Note a member's progress. The result is the queues whose acks are refused, since it no longer owns them."""

    bound = Bound(512, "ranges, trials and releases")

    subscription_id: UInt63
    member_id: str
    acks: Sequence[StreamAck]
    trials: Sequence[TrialChange]
    releases: Sequence[QueueRelease]

    def cost(self) -> int:
        return sum([len(ack.bounds) // 2 for ack in self.acks]) + len(self.trials) + len(self.releases)


class QueueOwners:
    """Applies those commands as 0.1.0 did, so that a replica which replays them ends with the same rows."""

    def __init__(self, queues: Queues, subscriptions: Subscriptions, offsets: Offsets) -> None:
        self._queues = queues
        self._subscriptions = subscriptions
        self._offsets = offsets

    @applies
    def assign(self, context: Context, command: AssignQueues) -> None:
        if (subscription := self._subscriptions.get(command.subscription_id)) is None:
            return
        for move in command.moves:
            before = self._offsets.ownership(subscription, move.queue)
            if before.epoch == move.epoch:
                suspect_ends = self._ends(subscription, move.queue) if before.held else before.suspect_ends
                after = Ownership(move.member_id, move.epoch + 1, held=True, suspect_ends=suspect_ends)
                self._offsets.set_ownership(subscription, move.queue, after)

    @applies
    def note_absence(self, context: Context, command: NoteAbsence) -> None:
        if (subscription := self._subscriptions.get(command.subscription_id)) is None:
            return
        for queue in range(subscription.queues):
            ownership = self._offsets.ownership(subscription, queue)
            if ownership.held and ownership.owner in command.member_ids:
                since_ms = (ownership.absent_since_ms or context.latest_ms) if command.absent else None
                self._offsets.set_ownership(subscription, queue, ownership._replace(absent_since_ms=since_ms))

    @applies
    def acknowledge(self, context: Context, command: AcknowledgeAsOwner) -> tuple[int, ...]:
        subscription = self._subscriptions.get(command.subscription_id)
        if subscription is None:
            return tuple(queue_of(ack.stream) for ack in command.acks)
        offsets = self._offsets
        member_id = command.member_id
        refused = []
        for ack in command.acks:
            if self._owned(subscription, queue_of(ack.stream), member_id, ack.epoch) is None:
                refused.append(queue_of(ack.stream))
            elif ack.bounds[-1] <= self._queues.end(*subscription.place(ack.stream)):
                offsets.acknowledge(subscription, ack.stream, ack.bounds)
        for change in command.trials:
            if (ownership := self._owned(subscription, change.queue, member_id, change.epoch)) is not None:
                offsets.set_ownership(subscription, change.queue, ownership._replace(trial=change.trial))
        for release in command.releases:
            if self._owned(subscription, release.queue, member_id, release.epoch) is not None:
                offsets.set_ownership(subscription, release.queue, Ownership(member_id, release.epoch))
        return tuple(refused)

    def admit_failure(self, subscription: Subscription, member_id: str, failure: Failure, *, killed: bool) -> bool:
        """Tell whether a failure comes from its queue's owner, and if so end the trial or the ownership."""
        queue = queue_of(failure.stream)
        if (ownership := self._owned(subscription, queue, member_id, failure.epoch)) is None:
            return False
        if killed:
            vacant = Ownership(epoch=failure.epoch, suspect_ends=self._ends(subscription, queue))
            self._offsets.set_ownership(subscription, queue, vacant)
        elif ownership.trial is not None and ownership.trial[:2] == (failure.stream, failure.position):
            self._offsets.set_ownership(subscription, queue, ownership._replace(trial=None))
        return True

    def _owned(self, subscription: Subscription, queue: int, member_id: str, epoch: int) -> Ownership | None:
        ownership = self._offsets.ownership(subscription, queue) if queue < subscription.queues else None
        return ownership if ownership is not None and (ownership.owner, ownership.epoch) == (member_id, epoch) else None

    def _ends(self, subscription: Subscription, queue: int) -> tuple[int, int]:
        return self._queues.end(subscription.topic_id, queue), self._queues.end(subscription.id, queue)
