"""Tells the leader what became of a member's messages, one request at a time."""

import logging
import math
from collections.abc import Callable

import trio
from msgspec.structs import replace

from mqcluster.client.consumer.in_flight import BatchAcks, MessageSet, batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Conflict, Error, UnknownOutcome
from mqcluster.protocol.groups import (
    FENCED,
    MAX_FAILURES_PER_REQUEST,
    MAX_SUCCESSES_PER_REQUEST,
    UNORDERED,
    JoinInfo,
    StreamRanges,
)
from mqcluster.protocol.requests.members import Acknowledge, AcknowledgeReply, Trial
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.client")

# A fast member's acknowledgements wait this long for others, so that a trickle does not double the log's entries.
_LINGER_S = 0.01
_POSTPONED_S = 0.02


class Committer:
    """Sends a member's acknowledgements, failures, releases and isolations. Its member calls `advance`."""

    def __init__(
        self,
        group: BrokerGroup,
        prefetched: PrefetchBuffer,
        join_info: JoinInfo,
        wake: Callable[[], None],
        on_error: Callable[[Error], None],
    ) -> None:
        self._group = group
        self._prefetched = prefetched
        self._join_info = join_info
        self._wake = wake
        self._on_error = on_error
        self._error: Error | None = None
        self._refusals = 0  # how often messages were settled too late, since the last `commit`
        self._request: Acknowledge | None = None  # from when it is made until it is carried out
        self._failed: list[Message] = []  # those that it names
        self._acked: list[BatchAcks] = []  # and where its acknowledgements came from
        self._call: Call[AcknowledgeReply] | None = None  # None while the request is postponed
        self._trial: Trial | None = None
        self._sent_trial: Trial | None = None
        self._answered_trial: Trial | None = None
        self._send_by = math.inf
        self._flush_wanted = False
        self._rounds = 0  # how many requests have been answered; `flush` waits on it
        self._answered = Signal()

    # Sending

    @property
    def is_releasing(self) -> bool:
        """Whether messages are on their way back to the leader."""
        return bool(self._prefetched.releases or (self._request is not None and self._request.releases))

    @property
    def unanswered_acks(self) -> tuple[StreamRanges, ...]:
        return () if self._request is None else self._request.acks

    @property
    def unanswered_failures(self) -> MessageSet:
        failures = () if self._request is None else self._request.failures
        return MessageSet(
            StreamRanges(each.stream, each.epoch, (each.position, each.position + 1)) for each in failures
        )

    def advance(self, session: int, now: float, *, lingers: bool) -> float:
        """Send what is due, and return when to look again."""
        prefetched = self._prefetched
        if self._call is not None:
            return math.inf
        if self._request is None:
            is_urgent = prefetched.failures or prefetched.releases or self._trial != self._sent_trial
            has_acks = prefetched.acks or prefetched.late_acks
            if is_urgent or prefetched.successes or (has_acks and (self._flush_wanted or not lingers)):
                self._send_by = now
            else:
                self._send_by = min(self._send_by, now + _LINGER_S) if has_acks else math.inf
        if now >= self._send_by:
            self._request = self._request or self._make_request(session)
            self._send_by = math.inf
            self._call = Call(self._request, b"", math.inf, self._on_reply)
            self._group.submit(self._call)
        elif self._flush_wanted and self._request is None:
            self._flush_wanted = False
            self._rounds += 2  # there is nothing to send, and no flush waits for more rounds than this
            self._answered.fire()
        return self._send_by

    def _make_request(self, session: int) -> Acknowledge:
        prefetched = self._prefetched
        failed = prefetched.take_failures(MAX_FAILURES_PER_REQUEST)
        self._failed = [each.message for each in failed]
        self._acked = prefetched.take_batch_acks()
        self._sent_trial = self._trial
        return Acknowledge(
            prefetched.subscription_id,
            self._join_info.member_id,
            session,
            tuple(each.failure for each in failed),
            prefetched.acks.take(),
            prefetched.releases.take(),
            prefetched.late_acks.take(),
            self._trial,
            prefetched.take_successes(MAX_SUCCESSES_PER_REQUEST),
        )

    def _on_reply(self, reply: AcknowledgeReply | Error, blob: memoryview) -> None:
        assert self._request is not None
        self._call = None
        self._wake()
        if isinstance(reply, Error):  # the member cannot go on, since nobody gets these messages while it holds them
            self._error = reply
            self._on_error(reply)
            reply = AcknowledgeReply((FENCED,) * len(self._failed))
        elif reply.is_postponed:
            # Getting in sync frees what the member does not claim. Later, it may hold the same messages again.
            self._request = replace(self._request, releases=())
            self._send_by = trio.current_time() + _POSTPONED_S
            return
        elif reply.was_late or FENCED in reply.failure_results:
            self._refusals += 1
            logger.warning("some messages were settled after this member had lost them, so they may come again")
        self._answered_trial = self._request.trial
        self._request = None
        if reply.wants_successes:
            self._prefetched.note_successes(self._acked)
        self._acked = []
        failed, self._failed = self._failed, []
        for message, result in zip(failed, reply.failure_results, strict=True):
            self._prefetched.on_failure_answered(message, result, self._group.now())
        self._rounds += 1
        self._answered.fire()

    # Waiting for commits

    async def flush(self) -> None:
        """Wait until everything that was settled before this call is committed or refused."""
        target = self._rounds + 1
        if self._request is not None:  # it was made too early to count
            target += 1
        while (self._rounds < target or self._needs_more_rounds) and self._error is None:
            self._flush_wanted = True
            self._wake()
            await self._answered.wait()

    @property
    def _needs_more_rounds(self) -> bool:
        """Failures and successes can take several requests."""
        is_sending = self._request is not None and (self._request.failures or self._request.successes)
        return bool(is_sending or self._prefetched.failures or self._prefetched.successes)

    async def commit(self, timeout_s: float) -> None:
        """Flush, and raise if anything that was settled since the last commit came too late."""
        with trio.move_on_after(timeout_s) as waiting:
            await self.flush()
        if waiting.cancelled_caught:
            raise self._uncommitted_error()
        self._raise_if_failed()
        refusals = self._refusals + self._prefetched.take_void_count()
        self._refusals = 0
        if refusals:
            raise Conflict(
                "this member had lost some messages before their acknowledgements committed, so another may get them "
                "too. Go on reading."
            )

    def check_committed(self) -> None:
        self._raise_if_failed()
        if self.has_uncommitted:
            raise self._uncommitted_error()

    @property
    def has_uncommitted(self) -> bool:
        if (request := self._request) is not None and (request.failures or request.acks or request.late_acks):
            return True
        return bool(self._prefetched.failures or self._prefetched.acks or self._prefetched.late_acks)

    def give_up(self, error: Error) -> None:
        """Stop waiting for the member to get in sync, since its heartbeats have ended."""
        self._error = self._error or error
        self._answered.fire()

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
        return self._trial is not None

    @property
    def may_be_blamed(self) -> bool:
        """Whether the leader might charge a message, if this process died now."""
        return bool(self._trial or self._sent_trial or self._answered_trial)

    async def begin_isolation(self, message: Message) -> None:
        """Tell the leader that this message is the one being handled, so that it is blamed if this process dies."""
        in_place = self._join_info.order != UNORDERED
        self._trial = Trial(batch_of(message).stream, message.position, message.attempt, in_place)
        await self.flush()

    def end_isolation(self) -> None:
        if self._trial is not None:
            self._trial = None
            self._wake()

    def close(self) -> None:
        if self._call is not None:
            self._group.withdraw(self._call)
