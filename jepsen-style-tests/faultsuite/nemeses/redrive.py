"""Changes of leader that are aimed at the `redrive` workload's requests, which are too short to be hit by chance."""

from contextlib import ExitStack
from functools import partial
from itertools import product

import trio

from faultsuite.checkers.redrive import PURGE, REDRIVE
from faultsuite.cluster import CLIENTS
from faultsuite.nemeses.network import on_links
from faultsuite.nemeses.processes import killed
from faultsuite.nemeses.scene import Layer, nemesis

_LETTERS = {REDRIVE: 600, PURGE: 20}  # a leader redrives 256 at a time, so a failover can fall inside one request
_REPLY_LATENCY_S = 0.3  # the time that there is to notice the request, and to stop its reply
_COMMIT_LATENCY_S = 0.04  # of each page of a redrive
_LOST_REPLY_S = 0.5


@nemesis(Layer.PROCESS, alone=True)
async def interrupt_redrive(scene):
    yield await _interrupt(scene, REDRIVE)


@nemesis(Layer.PROCESS, alone=True)
async def interrupt_purge(scene):
    yield await _interrupt(scene, PURGE)


async def _interrupt(scene, kind):
    """Replace the leader once a request has begun. The operator hears of that only when more letters have died."""
    workload = scene.group.cluster.workloads["redrive"]
    group = workload.broker_group
    by_transfer = scene.rng.random() < 0.5

    def to_operator(brokers):
        return product(brokers, CLIENTS[:1])

    async def replace_leader():
        with ExitStack() as faults:
            faults.enter_context(on_links(scene, "cut", to_operator([leader])))
            with on_links(scene, "cut", to_operator(followers)):
                if by_transfer:
                    await group.retry("a transfer", partial(_transfer, group, leader, scene.rng.choice(followers)))
                else:
                    faults.enter_context(killed(scene, [leader]))
                slowness.close()
                await workload.add_latecomers()
            await trio.sleep(_LOST_REPLY_S)  # the new leader's word gets ahead of the old one's reply

    async with workload.turn:
        await workload.stock_up(_LETTERS[kind])
        await group.until_whole()
        leader = await group.leader()
        followers = [member for member in group.members if member != leader]
        scene = scene._replace(group=group, leader=leader)
        with ExitStack() as slowness:
            slowness.enter_context(on_links(scene, "latency_s", to_operator([leader]), _REPLY_LATENCY_S))
            slowness.enter_context(on_links(scene, "latency_s", product(followers, [leader]), _COMMIT_LATENCY_S))
            await workload.request(kind, replace_leader)
    return f"{scene.names([leader])} {'hands over' if by_transfer else 'is killed'}"


async def _transfer(group, leader, successor):
    await group.client.admin.transfer(successor)
    return await group.leader() != leader
