"""mqcluster, through the workloads of `mqcluster bench`; and the limits of the machine."""

import signal
import time
from contextlib import AsyncExitStack

import trio

import mqcluster
from benchmarks.bench import MB, TOPIC
from benchmarks.machine import disk, quorum
from benchmarks.ours.failover import time_failover_ms
from benchmarks.ours.group import settled
from benchmarks.ours.shop import run_shop
from benchmarks.ours.sustained import put_deduplicated
from benchmarks.rivals.contestant import Contestant
from benchmarks.rivals.rows import RETENTION_BYTES
from mqcluster.cli.bench import workloads
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

_GIVE_UP_S = 300


class Ours(Contestant):
    """The contestant that is mqcluster under its own client."""

    def launch(self, root):
        async def first_ack(client):
            await client.admin.create_topic(TOPIC)
            await settled(client)
            await client.send(TOPIC, b"")

        started_at = time.perf_counter()
        self._group = self.enter_context(LocalGroup(root, free_addresses(3)))
        self.callback(lambda: self._group.kill(*self._group.processes))
        self._with_client(first_ack)
        return started_at

    def brokers(self):
        return self._group.processes.values()

    def _with_client(self, body):
        async def connected():
            with trio.fail_after(_GIVE_UP_S * max(1, self.bench.scale)):
                async with mqcluster.connect(self._group.servers) as client:
                    return await body(client)

        return trio.run(connected)

    def run(self, job, client, seconds):
        workload = {
            "put": lambda trial: workloads.pipelined(trial, job.argument),
            "records": lambda trial: workloads.keyed(trial, self.records),
            "spread": lambda trial: workloads.spread(trial, self.bench.count(job.argument)),
            "send": lambda trial: workloads.one_at_a_time(trial, job.argument),
            "tasks": lambda trial: workloads.awaited(trial) if job.argument == 1 else self._apart(trial, job.argument),
            "commit": workloads.transactions,
            "consume": workloads.consume,
            "together": workloads.together,
            "release": workloads.release,
            "dedup": lambda trial: put_deduplicated(*trial),
            "shop": lambda trial: run_shop(self._group.servers, trial.topic, trial.seconds),
        }[job.verb]

        async def on_new_topic(client):
            async with workloads.own_topics(client) as (topic,):
                if job.kind == "plain":
                    await client.admin.update_topic(topic, retention_size=RETENTION_BYTES)
                await settled(client)
                return await workload(workloads.Trial(client, topic, seconds))

        return self._with_client(on_new_topic)

    async def _apart(self, trial, connections):
        async with AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(mqcluster.connect(self._group.servers)) for _ in range(connections)
            ]
            for client in clients:
                await client.admin.topic(trial.topic)  # it finds the leader
            return await workloads.awaited(trial, clients)

    def fail_over(self, job):
        return {
            "": self._with_client(lambda client: time_failover_ms(self._group, client, signal.Signals[job.argument]))
        }


class Machine(Contestant):
    """What no broker can beat: three writers that sync, and a quorum write with no protocol."""

    warm_up = (0,)

    def start(self):
        return {}

    def brokers(self):
        return ()

    def run(self, job, client, seconds):
        if job.verb == "send":
            return quorum.write(self.bench)
        return {"rate": max(disk.three_writers(self.bench).values()) * MB / job.argument}
