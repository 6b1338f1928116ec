"""What is the same for mqcluster and for a peer: timing the start, and watching memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.ours.memory import memory_mb

_SAMPLE_S = 0.02


class Contestant(ExitStack):
    """A cluster, which runs for as long as the block lasts, and its clients.

    A subclass has `launch(root)`, which waits for the first acknowledgement and returns when the launch began;
    `brokers()`, their processes; `run(job, client, seconds)`, which returns {key: sample}; and `fail_over(job)`, which
    returns {client: milliseconds}.
    """

    clients = ("",)  # the first is the native one
    warm_up = (0.2,)  # for each client, how long it first runs each job unmeasured, as a share of a sample
    rehearsal = 0  # the same for the native client, again just before each job. Few cores compile Java slowly
    version = ""

    def __init__(self, bench, records, sustained_s=0):
        """With `sustained_s`, a sample lasts that long. Otherwise it is a burst."""
        super().__init__()
        self.sustained_s = sustained_s
        self.bench = bench
        self.records = records

    def clients_for(self, job):
        return ("",) if job.verb == "memory" else self.clients

    def start(self):
        started_at = self.launch(self.enter_context(self.bench.scratch()))
        return {"s": time.perf_counter() - started_at, "MB": self.largest_mb()}

    def largest_mb(self):
        return max(map(memory_mb, self.brokers()))

    def peak_mb(self, job, seconds):
        with ThreadPoolExecutor(1) as pool:
            peak_mb = 0
            load = pool.submit(self.run, job._replace(verb="put"), self.clients[0], seconds)
            while not load.done():
                peak_mb = max(peak_mb, self.largest_mb())
                time.sleep(_SAMPLE_S)
        load.result()
        return peak_mb
