"""What a workload is."""

from itertools import count
from random import Random

import trio


class Workload:
    """The base of every workload: operations that run during the faults, and the checkers that judge them."""

    name = ""
    checkers = ()  # each takes this workload's operations, and yields a sentence for each violation
    breakages = ()
    nemeses = ()  # faults of its own, which join the mix when it runs
    needs_gateways = False
    needs_several_groups = False
    warm_up_operations = 60  # how many operations of the run succeed before the first fault
    finishes_first = False
    has_leases = False  # whether its child processes are members of a consumer group

    def __init__(self, cluster, history, seed, timeout_s):
        self.cluster = cluster
        self.history = history
        self.timeout_s = timeout_s
        self.rng = Random(f"{seed} {self.name}")
        self.stopping = False
        self._numbers = count()

    async def prepare_early(self):
        """Set up what must be older than the cluster's late group, if it has one."""

    async def prepare(self):
        """Set up, before any fault."""

    async def run(self, clients):
        """Make operations until `stopping`, and then return when they have ended."""
        raise NotImplementedError

    async def archive(self, task_status):
        """Until cancelled, record what `finish` could no longer read from a log that is being truncated."""
        raise NotImplementedError

    async def finish(self):
        """Make the last operations, on a healed group."""
        raise NotImplementedError

    def unique(self, prefix):
        return f"{prefix}-{next(self._numbers)}"

    def some_timeout_s(self):
        """Short timeouts make unknown outcomes, and long ones make retries."""
        return self.timeout_s * self.rng.choice([0.2, 1])

    async def repeat(self, pause_s, step, *arguments):
        """Call `step` until the run stops, with pauses that average `pause_s`."""
        while not self.stopping:
            await step(*arguments)
            await trio.sleep(self.rng.uniform(0, 2 * pause_s))
