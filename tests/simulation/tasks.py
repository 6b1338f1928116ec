"""Trio as a guest of the world: its tasks run between the world's events, on its clock, in an order set by the seed."""

import math
from random import Random

import trio
from simulation.checker import require

# Each turn of trio's loop takes this long, so a task that waits for the next millisecond by spinning gets there.
_TURN_S = 0.00001
_MOST_TURNS = 50_000


class _Clock(trio.abc.Clock):
    def __init__(self, world):
        self._world = world

    def start_clock(self):
        pass

    def current_time(self):
        return self._world.now

    def deadline_to_sleep_time(self, deadline):
        """Trio never sleeps, so it needs no thread. It just gets no turn until it has something to do."""
        return 0


class Tasks:
    """One run of trio, for the length of a `with` block. An exception in any task comes out of `settle`."""

    def __init__(self, world):
        self.nursery = None
        self._world = world
        self._next_turn = self._outcome = None
        self._wake_at = math.inf

    def __enter__(self):
        world = self._world
        world.replace("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
        world.replace("trio._core._run._r", Random(world.rng.random()))
        world.replace("trio.to_thread.run_sync", self._run_as_if_on_a_thread)
        trio.lowlevel.start_guest_run(
            self._main,
            run_sync_soon_threadsafe=lambda turn: setattr(self, "_next_turn", turn),
            done_callback=lambda outcome: setattr(self, "_outcome", outcome),
            host_uses_signal_set_wakeup_fd=True,
            clock=_Clock(world),
        )
        # `current_statistics` tells the same, but is too slow to call after every event.
        self._runner = trio._core._run.GLOBAL_RUN_CONTEXT.runner
        self.settle()
        return self

    def __exit__(self, *failure):
        """A task that is shielded, as a member is while it leaves, runs on to its own deadline."""
        self.nursery.cancel_scope.cancel()
        self.settle()

    async def _main(self):
        async with trio.open_nursery() as self.nursery:
            await trio.sleep_forever()

    async def _run_as_if_on_a_thread(self, function, *args, **options):
        """Let the state change before the caller sees the result, as it may in a broker."""
        await trio.lowlevel.checkpoint_if_cancelled()
        result = function(*args)
        with trio.CancelScope(shield=True):
            await trio.sleep(self._world.rng.random() * 0.005)
        return result

    def settle(self):
        """Run tasks until all of them wait."""
        world = self._world
        turns = 0
        while self._outcome is None:
            deadline = self._runner.deadlines.next_deadline()
            if not self._runner.runq and deadline > world.now:
                if not self.nursery.cancel_scope.cancel_called:
                    self._wake_by(deadline)
                    return
                if deadline < math.inf:
                    world.now = deadline
            turns += 1
            require(turns != _MOST_TURNS, "progress", "a task spins")
            world.now += _TURN_S
            self._next_turn()
            if self._outcome is not None:
                self._raise_any_failure()

    def _wake_by(self, deadline):
        world = self._world
        if deadline < self._wake_at or self._wake_at <= world.now:
            self._wake_at = deadline
            world.after(deadline - world.now + _TURN_S, lambda: None)

    def _raise_any_failure(self):
        try:
            self._outcome.unwrap()
        except BaseExceptionGroup as group:
            failure = group
        else:
            return
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        raise failure
