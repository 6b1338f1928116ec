"""Sends a member's acknowledgements, failures, trials and hand-backs to the leader, one request at a time."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from mqcluster.client.consumer.in_flight import OwnedQueue, batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup, Call
from mqcluster.protocol.errors import Conflict, Error, UnknownOutcome
from mqcluster.protocol.groups import FENCED, MAX_FAILURES_PER_REQUEST
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.client")

# Acknowledgements wait this long for others, so that a steady trickle does not double the log's entries.
_LINGER_S = 0.01
# A reader that has come back for more, but left a message unsettled, holds up a hand-back this long.
_ABANDON_S = 5.0


class Committer:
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
        self.is_handling: Callable[[], bool] = lambda: True  # whether the reader may be at work on a message
        self.refusals = 0
        self._group, self._prefetched, self._member_id, self._wake, self._ordered = (
            group,
            prefetched,
            member_id,
            wake,
            ordered,
        )
        self._on_error = on_error
        self._error: Error | None = None
        self._call: Call | None = None
        self._trials: dict[OwnedQueue, tuple[int, int, int, bool] | None] = {}
        self._on_trial: OwnedQueue | None = None
        self._send_by = math.inf
        self._urgent = self._finishing = False
        self._hand_back = True
        self._rounds = 0
        self._answered = Signal()

    @property
    def is_isolating(self) -> bool:
        return self._on_trial is not None

    def advance(self, subscription_id: int, now: float) -> float:
        """Send what is due, and return when to look again."""
        prefetched = self._prefetched
        if self._call is not None:
            return math.inf
        stopped = [
            owned_queue for owned_queue in prefetched.queues.values() if not owned_queue.active and self._hand_back
        ]
        releases = [owned_queue for owned_queue in stopped if self._may_hand_back(owned_queue, now)]
        acking = [owned_queue for owned_queue in prefetched.queues.values() if owned_queue.acks]
        self._send_by = min(self._send_by, now + _LINGER_S) if acking else math.inf
        if prefetched.failures or releases or self._trials or (acking and (self._urgent or now >= self._send_by)):
            self._send(subscription_id, acking, releases)
            return math.inf
        if self._urgent:
            self._urgent = False
            self._rounds += 2
            self._answered.fire()
        return min(self._send_by, now + _ABANDON_S / 10 if stopped else math.inf)

    def _may_hand_back(self, owned_queue: OwnedQueue, now: float) -> bool:
        if len(self._prefetched.failures) > MAX_FAILURES_PER_REQUEST:
            return False
        abandoned = self._finishing or (now - owned_queue.stopped_at > _ABANDON_S and not self.is_handling())
        return not owned_queue.batches or abandoned

    def _send(self, subscription_id: int, acking: list[OwnedQueue], releases: list[OwnedQueue]) -> None:
        prefetched = self._prefetched
        failing = [
            prefetched.failures.popleft() for _ in range(min(len(prefetched.failures), MAX_FAILURES_PER_REQUEST))
        ]
        acks = [
            (stream, owned_queue.epoch, bounds) for owned_queue in acking for stream, bounds in owned_queue.acks.items()
        ]
        trials = [(owned_queue.queue, owned_queue.epoch, trial) for owned_queue, trial in self._trials.items()]
        for owned_queue in acking:
            owned_queue.acks = {}
        for owned_queue in releases:
            prefetched.drop(owned_queue)
        self._trials, self._send_by = {}, math.inf
        failures, handed_back = (
            [tuple(f) for _, f in failing],
            [(owned_queue.queue, owned_queue.epoch) for owned_queue in releases],
        )
        head = (Op.SETTLE, subscription_id, self._member_id, failures, acks, trials, handed_back)
        self._call = Call(head, b"", math.inf, partial(self._settled, [message for message, _ in failing]), writes=True)
        self._group.submit(self._call)

    def _settled(self, failed: list[Message], result: Any, blob: memoryview) -> None:
        self._call = None
        if isinstance(result, Error):  # only a queue's next owner would fetch these messages again
            self._error = result
            self._on_error(result)
            result = [FENCED] * len(failed), ()
        results, refused = result
        if refused or FENCED in results:
            self._refuse()
        for message, outcome in zip(failed, results, strict=True):
            self._prefetched.failure_settled(message, outcome, self._group.now())
        self._rounds += 1
        self._answered.fire()
        self._wake()

    def lose(self, owned_queue: OwnedQueue) -> None:
        """Forget a queue that the leader has taken away."""
        self._prefetched.collect()
        if owned_queue.acks:
            self._refuse()
        self._trials.pop(owned_queue, None)
        self._prefetched.drop(owned_queue)

    def _refuse(self) -> None:
        self.refusals += 1
        logger.warning("a queue moved before its acknowledgements committed, so some messages may come again")

    async def flush(self) -> None:
        """Wait until everything that was settled before this call is committed or refused."""
        # The request in flight, if there is one, was made too early to count.
        target = self._rounds + 1 + (self._call is not None)
        while self._rounds < target or self._prefetched.failures:
            self._urgent = True
            self._wake()
            await self._answered.wait()

    async def commit(self, timeout_s: float) -> None:
        with trio.move_on_after(timeout_s) as waiting:
            await self.flush()
        if waiting.cancelled_caught:
            raise self._uncommitted()
        self._check_not_turned_down()
        refusals, self.refusals = self.refusals + self._prefetched.take_late_acks(), 0
        if refusals:
            raise Conflict(
                "a queue moved to another member before some acknowledgements committed, so those messages "
                "may be delivered again. Go on reading."
            )

    def _check_not_turned_down(self) -> None:
        if self._error is not None:
            raise type(self._error)(*self._error.args)

    def check_committed(self) -> None:
        self._check_not_turned_down()
        if self.has_uncommitted:
            raise self._uncommitted()

    @property
    def has_uncommitted(self) -> bool:
        sent = self._call is not None and (self._call.head[3] or self._call.head[4])
        return bool(
            sent
            or self._prefetched.failures
            or any(owned_queue.acks for owned_queue in self._prefetched.queues.values())
        )

    def _uncommitted(self) -> UnknownOutcome:
        return UnknownOutcome(
            f"the last acknowledgements may not be committed, so those messages may come again: "
            f"{self._group.diagnosis()}"
        )

    async def begin_isolation(self, message: Message) -> None:
        """Record that this message is the one being handled, so that it is blamed if this process dies."""
        self.end_isolation()
        chunk = batch_of(message)
        self._on_trial = chunk.owned_queue
        self._trials[chunk.owned_queue] = (chunk.stream, message.position, message.attempt, self._ordered)
        await self.flush()

    def end_isolation(self) -> None:
        if self._on_trial is not None:
            self._trials[self._on_trial], self._on_trial = None, None
            self._wake()

    def finish(self, *, hand_back: bool) -> None:
        """Nothing more will be settled."""
        self._finishing, self._hand_back = True, hand_back

    def close(self) -> None:
        if self._call is not None:
            self._group.withdraw(self._call)
