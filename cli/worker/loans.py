"""One loan, as the supervisor sees it: settling what the process finishes, and taking back what it does not start."""

import math
from typing import NamedTuple

import trio

from mqcluster.cli.worker.channel import Loan, Returned, Settled
from mqcluster.cli.worker.lent_messages import lend
from mqcluster.cli.worker.pool import Slot
from mqcluster.client.message import Message
from mqcluster.protocol.util.clock import current_clock

# A process that has not started a loan by then is held up, as by a job that keeps the interpreter lock.
_START_FIRST_S = 1.0
# No message waits longer than this behind a job that was expected to be quick.
_START_OTHERS_S = 0.05
# After a time to start, for a step that was counted just before it to be seen.
_MARGIN_S = 0.005


class Interrupted(NamedTuple):
    """The message that was running when its process ended."""

    message: Message
    overran: bool


class OpenLoan:
    """Lends messages to a slot, and follows them until the slot is free or its process has ended."""

    def __init__(self, slot: Slot, messages: list[Message], time_limit_s: float) -> None:
        self.finished = 0  # how many of the messages the handler is done with
        self.busy_s = math.inf  # how long the process took over those, if it has said
        self._child, self._slot = slot
        self._messages = messages
        self._time_limit_s = time_limit_s
        self._settled: set[int] = set()  # by the handler itself, or by its failure
        self._lent = len(messages)  # the rest have been taken back
        self._overrunning: int | None = None
        self._is_late = False
        self._is_over = False
        self._waiting = trio.CancelScope()
        self._monotonic = current_clock().monotonic

    async def run(self) -> Interrupted | None:
        """A cancellation kills the process, since its job must not go on beside the next attempt."""
        child = self._child
        now = self._monotonic()
        loan = Loan(self._slot, lend(self._messages), now + _START_FIRST_S, now + _START_OTHERS_S)
        child.progress.steps[self._slot] = 0
        child.listeners[self._slot] = self._on_notice
        child.send(loan)
        try:
            with self._waiting:
                await self._watch(loan)
        finally:
            steps = self._acknowledge_finished()
            del child.listeners[self._slot]
            child.late_loans -= self._is_late
            if not self._is_over:
                child.kill()
        self._take_back_from((steps + 1) // 2)
        if steps % 2 and self.finished < self._lent and self.finished not in self._settled:
            return Interrupted(self._messages[self.finished], overran=self._overrunning == self.finished)
        return None

    def _on_notice(self, notice: Settled | Returned | None) -> None:
        if isinstance(notice, Settled):
            self._settled.add(notice.number)
            message = self._messages[notice.number]
            if notice.nack is None:
                message.ack()
            else:
                message.batch.fail(message, notice.nack)
            return
        if notice is not None:
            self.busy_s = notice.busy_s
        self._is_over = True
        self._waiting.cancel()

    async def _watch(self, loan: Loan) -> None:
        """Most loans are over, which cancels this, before the first sleep is."""
        if self._lent > 1:
            await self._sleep_until(loan.start_others_by + _MARGIN_S)
            self._take_back_from(max(1, (self._acknowledge_finished() + 1) // 2))
        progress = self._child.progress
        while not progress.steps[self._slot] and self._monotonic() < loan.start_first_by + _MARGIN_S:
            await self._sleep_until(min(loan.start_first_by + _MARGIN_S, self._monotonic() + self._time_limit_s))
        if not progress.steps[self._slot]:
            self._take_back_from(0)
            self._is_late = True
            self._child.late_loans += 1
        elif self._time_limit_s < math.inf:
            await self._sleep_until(progress.started_at[self._slot] + self._time_limit_s)
            if (steps := progress.steps[self._slot]) % 2:
                self._overrunning = steps // 2
                self._child.kill()
        await trio.sleep_forever()

    async def _sleep_until(self, time: float) -> None:
        await trio.sleep(max(0.0, time - self._monotonic()))

    def _acknowledge_finished(self) -> int:
        """Return the slot's steps. A failure's notice is sent before its step, so the notices are read after them."""
        steps = self._child.progress.steps[self._slot]
        if not self._is_over:
            self._child.read_notices()
        for number in range(self.finished, steps // 2):
            if number not in self._settled:
                self._messages[number].ack()
        self.finished = steps // 2
        return steps

    def _take_back_from(self, number: int) -> None:
        """Give the messages that can never start back to the group, which charges no attempt."""
        for message in self._messages[number : self._lent]:
            message.release()
        self._lent = min(number, self._lent)
