"""The supervisor's handler: it lends messages to the pool, and decides whose attempt fails when a process ends."""

import logging
from collections.abc import Iterator
from itertools import islice

from mqcluster.cli.worker.child import Child
from mqcluster.cli.worker.loans import Interrupted, OpenLoan
from mqcluster.cli.worker.pool import Pool, Slot
from mqcluster.client.consumer.handler_loop import BulkHandler
from mqcluster.client.message import Message
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.durations import format_duration_ms

logger = logging.getLogger("mqcluster.worker")

# A loan has as many messages as should take this long, within these bounds.
_LOAN_S = 0.005
_MOST_MESSAGES = 512
_MOST_BYTES = MIB
# A message that has found no slot by then goes back to the group, since another worker may have one.
_SLOT_WAIT_S = 1.0
_MOST_REMEMBERED = 10_000


class Dispatcher(BulkHandler):
    """`consume` calls it in one task for each slot.

    A message that was running when its process ended fails an attempt only if it alone can be the cause. Any other runs
    again as the same attempt. It runs *alone*, in a process with no other job, if it may be the cause, or has been
    interrupted before. So does the next attempt of a message that was the cause, except after a first overrun.
    """

    def __init__(self, pool: Pool, time_limit_s: float) -> None:
        self._pool = pool
        self._time_limit_s = time_limit_s
        self._loan_size = 1
        self._run_alone: dict[str, None] = {}  # ids, the oldest first

    async def handle_some(self, messages: Iterator[Message]) -> None:
        """Take as many of the messages as one loan should have."""
        together: list[Message] = []
        size_bytes = 0
        for message in islice(messages, self._loan_size):
            if self._run_alone and message.id in self._run_alone:
                if not together:
                    await self._lend_alone(message)
                    return
                message.release()
                break
            together.append(message)
            size_bytes += len(message.body)
            if size_bytes >= _MOST_BYTES:
                break
        await self._lend_together(together)

    async def _lend_together(self, messages: list[Message]) -> None:
        slot = await self._pool.take_slot(_SLOT_WAIT_S)
        if (interrupted := await self._lend(slot, messages)) is None:
            return
        assert slot is not None
        if slot.child.was_killed:  # for another's time limit, or because the worker is stopping
            interrupted = await self._lend(await self._pool.take_slot(_SLOT_WAIT_S), [interrupted])
        if interrupted is not None:
            await self._lend_alone(interrupted)

    async def _lend_alone(self, message: Message) -> None:
        async with self._pool.whole_process() as slot:
            self._run_alone.pop(message.id, None)
            if await self._lend(slot, [message]) is not None:
                message.release()

    async def _lend(self, slot: Slot | None, messages: list[Message]) -> Message | None:
        """Return the message, if there is one, that was interrupted and has not failed."""
        if slot is None:
            for message in messages:
                message.release()
            return None
        loan = OpenLoan(slot, messages, self._time_limit_s)
        try:
            interrupted = await loan.run()
        finally:
            self._pool.give_back(slot)
        fitting = int(loan.finished * _LOAN_S / max(loan.busy_s, 1e-6))
        self._loan_size = max(1, min(fitting, 2 * self._loan_size, _MOST_MESSAGES))
        if interrupted is None or self._fail_if_cause(interrupted, slot.child):
            return None
        return interrupted.message

    def _fail_if_cause(self, interrupted: Interrupted, child: Child) -> bool:
        message = interrupted.message
        if interrupted.overran:
            reason = f"the handler passed the time limit of {format_duration_ms(round(self._time_limit_s * 1000))}"
        elif child.jobs_at_death == 1 and not child.was_killed and child.unfit is None:
            reason = f"the worker died while it handled this message: its process {child.describe_end()}"
        else:
            return False
        logger.warning("attempt %d of %s failed: %s", message.attempt, message.id, reason)
        # One outage makes many jobs overrun, and those must not all queue for one process.
        if self._pool.concurrency > 1 and (message.attempt > 1 or not interrupted.overran):
            self._remember(message)
        message.retry(reason)
        return True

    def _remember(self, message: Message) -> None:
        self._run_alone[message.id] = None
        if len(self._run_alone) > _MOST_REMEMBERED:
            del self._run_alone[next(iter(self._run_alone))]
