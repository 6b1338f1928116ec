"""Tells the leader what became of a member's messages, and hands queues back, one request at a time."""

import logging
import math
from collections.abc import Callable
from functools import partial

import trio

from mqcluster.client.consumer.in_flight import OwnedQueue, batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Conflict, Error, UnknownOutcome
from mqcluster.protocol.groups import FENCED, MAX_FAILURES_PER_REQUEST
from mqcluster.protocol.requests.members import (
    AckedRanges,
    Acknowledge,
    AcknowledgeReply,
    QueueRelease,
    Trial,
    TrialUpdate,
)
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.client")

# Acknowledgements wait this long for others, so that a steady trickle does not double the log's entries.
_LINGER_S = 0.01
# A reader that has come back for more, but left a message unsettled, holds up a hand-back this long.
_ABANDON_S = 5.0


class Committer:
    """Sends a member's acknowledgements, failures, isolations and hand-backs. The member's task calls `advance`."""

    def __init__(
        self,
        group: BrokerGroup,
        prefetched: PrefetchBuffer,
        member_id: str,
        wake: Callable[[], None],
        on_error: Callable[[Error], None],
        *,
        ordered: bool,
    ) -> None:
        self.is_handling: Callable[[], bool] = lambda: True  # whether the program may be at work on a message
        self._group = group
        self._prefetched = prefetched
        self._member_id = member_id
        self._wake = wake
        self._on_error = on_error
        self._ordered = ordered
        self._error: Error | None = None
        self._refusals = 0  # how often acknowledgements were lost to a queue's move, since the last `commit`
        self._call: Call[AcknowledgeReply] | None = None
        self._call_settles = False  # that call carries acknowledgements or failures
        self._unsent_isolations: dict[OwnedQueue, Trial | None] = {}  # None ends the queue's isolation
        self._isolating: OwnedQueue | None = None
        self._send_by = math.inf
        self._flush_wanted = False
        self._finishing = False
        self._hands_back = True
        self._rounds = 0  # how many requests have been answered; `flush` waits on it
        self._answered = Signal()

    # Sending

    def advance(self, subscription_id: int, now: float) -> float:
        """Send what is due, and return when to look again."""
        if self._call is not None:
            return math.inf
        queues = self._prefetched.queues.values()
        stopped = [queue for queue in queues if not queue.active] if self._hands_back else []
        releases = [queue for queue in stopped if self._may_hand_back(queue, now)]
        with_acks = [queue for queue in queues if queue.acks]
        self._send_by = min(self._send_by, now + _LINGER_S) if with_acks else math.inf
        acks_are_due = with_acks and (self._flush_wanted or now >= self._send_by)
        if acks_are_due or releases or self._prefetched.failures or self._unsent_isolations:
            self._send(subscription_id, with_acks, releases)
            return math.inf
        if self._flush_wanted:
            self._flush_wanted = False
            self._rounds += 2  # there is nothing to send, and no flush waits for more rounds than this
            self._answered.fire()
        if stopped:
            return min(self._send_by, now + _ABANDON_S / 10)
        return self._send_by

    def _may_hand_back(self, queue: OwnedQueue, now: float) -> bool:
        if len(self._prefetched.failures) > MAX_FAILURES_PER_REQUEST:  # some might follow their queue's release
            return False
        if not queue.batches or self._finishing:
            return True
        return now - queue.stopped_at > _ABANDON_S and not self.is_handling()

    def _send(self, subscription_id: int, with_acks: list[OwnedQueue], releases: list[OwnedQueue]) -> None:
        failed = self._prefetched.take_failures(MAX_FAILURES_PER_REQUEST)
        acks = []
        for queue in with_acks:
            acks += [AckedRanges(stream, queue.epoch, tuple(bounds)) for stream, bounds in queue.acks.items()]
            queue.acks = {}
        isolations = [TrialUpdate(queue.number, queue.epoch, each) for queue, each in self._unsent_isolations.items()]
        for queue in releases:
            self._prefetched.drop(queue)
        self._unsent_isolations = {}
        self._send_by = math.inf
        request = Acknowledge(
            subscription_id,
            self._member_id,
            tuple(each.failure for each in failed),
            tuple(acks),
            tuple(isolations),
            tuple(QueueRelease(queue.number, queue.epoch) for queue in releases),
        )
        self._call_settles = bool(failed or acks)
        self._call = Call(request, b"", math.inf, partial(self._on_reply, [each.message for each in failed]))
        self._group.submit(self._call)

    def _on_reply(self, failed: list[Message], reply: AcknowledgeReply | Error, blob: memoryview) -> None:
        self._call = None
        if isinstance(reply, Error):  # the member cannot go on, since only a queue's next owner fetches these again
            self._error = reply
            self._on_error(reply)
            reply = AcknowledgeReply(failure_results=(FENCED,) * len(failed), refused_queues=())
        if reply.refused_queues or FENCED in reply.failure_results:
            self._count_refusal()
        for message, result in zip(failed, reply.failure_results, strict=True):
            self._prefetched.on_failure_answered(message, result, self._group.now())
        self._rounds += 1
        self._answered.fire()
        self._wake()

    def lose(self, queue: OwnedQueue) -> None:
        """Forget a queue that the leader has taken away."""
        self._prefetched.collect()
        if queue.acks:
            self._count_refusal()
        self._unsent_isolations.pop(queue, None)
        self._prefetched.drop(queue)

    def _count_refusal(self) -> None:
        self._refusals += 1
        logger.warning("a queue moved before its acknowledgements committed, so some messages may come again")

    # Waiting for commits

    async def flush(self) -> None:
        """Wait until everything that was settled before this call is committed or refused."""
        target = self._rounds + 1
        if self._call is not None:  # that request was made too early to count
            target += 1
        while self._rounds < target or self._prefetched.failures:
            self._flush_wanted = True
            self._wake()
            await self._answered.wait()

    async def commit(self, timeout_s: float) -> None:
        """Flush, and raise if anything that was settled since the last commit did not count."""
        with trio.move_on_after(timeout_s) as waiting:
            await self.flush()
        if waiting.cancelled_caught:
            raise self._uncommitted_error()
        self._raise_if_failed()
        refusals = self._refusals + self._prefetched.take_late_acks()
        self._refusals = 0
        if refusals:
            raise Conflict(
                "a queue moved to another member before some acknowledgements committed, so those messages "
                "may be delivered again. Go on reading."
            )

    def check_committed(self) -> None:
        self._raise_if_failed()
        if self.has_uncommitted:
            raise self._uncommitted_error()

    @property
    def has_uncommitted(self) -> bool:
        if self._call is not None and self._call_settles:
            return True
        return bool(self._prefetched.failures) or any(queue.acks for queue in self._prefetched.queues.values())

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def _uncommitted_error(self) -> UnknownOutcome:
        return UnknownOutcome(
            f"the last acknowledgements may not be committed, so those messages may come again: "
            f"{self._group.diagnosis()}"
        )

    # Isolation

    @property
    def is_isolating(self) -> bool:
        return self._isolating is not None

    async def begin_isolation(self, message: Message) -> None:
        """Record that this message is the one being handled, so that it is blamed if this process dies."""
        self.end_isolation()
        batch = batch_of(message)
        self._isolating = batch.owned_queue
        suspect = Trial(batch.stream, message.position, message.attempt, self._ordered)
        self._unsent_isolations[batch.owned_queue] = suspect
        await self.flush()

    def end_isolation(self) -> None:
        if self._isolating is not None:
            self._unsent_isolations[self._isolating] = None
            self._isolating = None
            self._wake()

    # Ending

    def finish(self, *, hand_back: bool) -> None:
        """Say that nothing more will be settled, so no queue need wait for its open messages."""
        self._finishing = True
        self._hands_back = hand_back

    def close(self) -> None:
        if self._call is not None:
            self._group.withdraw(self._call)
