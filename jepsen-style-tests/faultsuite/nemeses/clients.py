"""Pauses of the workloads' child processes. Their crews kill and dismiss them all the time, beside every fault."""

from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio

from faultsuite.nemeses.processes import killed
from faultsuite.nemeses.scene import Layer, nemesis
from mqcluster.protocol.groups import LEASE_S

_AIM_S = 2
# The leader checks leases twice a second, and the next holder needs a moment to commit something.
_TAKEOVER_S = 1.2
_HANDOUT_S = 0.5  # for a new leader to give the other member whatever it thinks is free


@contextmanager
def _paused(crews, victims):
    with ExitStack() as stack:
        for crew in crews:
            crew.calm = True
            stack.callback(setattr, crew, "calm", False)
        for child in victims:
            stack.enter_context(child.paused())
        yield stack


def _names(children):
    return ", ".join(child.name for child in children)


@nemesis(Layer.CLIENT)
async def pause_clients(scene):
    crews = scene.group.cluster.crews
    victims = [scene.rng.choice(crew.children) for crew in crews if crew.children]
    with _paused(crews, victims):
        yield _names(victims)


@nemesis(Layer.CLIENT)
async def outlast_lease(scene):
    """Pause a member of each group with a message in hand, until it counts as silent. A short lease then ends."""
    async with _holders_paused(scene) as victims:
        await trio.sleep(LEASE_S + _TAKEOVER_S if victims else 0)
        yield _names(victims)


@nemesis(Layer.PROCESS, alone=True)
async def depose_under_holder(scene):
    """Kill the leader while a member of each group is paused with a message in hand, which it must keep."""
    with ExitStack() as stack:
        async with _holders_paused(scene) as victims:
            leader = stack.enter_context(killed(scene, [scene.leader]))
            with trio.move_on_after(LEASE_S / 4):
                await scene.group.until_writable()
            await trio.sleep(_HANDOUT_S)
        yield f"{leader}, under {_names(victims)}"


@asynccontextmanager
async def _holders_paused(scene):
    crews = scene.group.cluster.crews
    victims = {}
    with _paused(crews, ()) as stack:
        with trio.move_on_after(_AIM_S):
            while waiting := [crew for crew in crews if crew.workload.has_leases and crew not in victims]:
                for crew in waiting:
                    if child := _pause_one_at_work(crew, stack):
                        victims[crew] = child
                await trio.sleep(0.005)
        yield victims.values()


def _pause_one_at_work(crew, stack):
    for child in filter(_has_a_message, crew.children):
        with ExitStack() as pause:
            pause.enter_context(child.paused())
            if _has_a_message(child):
                stack.push(pause.pop_all())
                return child
    return None


def _has_a_message(child):
    child.journal.catch_up()
    return any(op.kind == "deliver" for op in child.journal.ops[-1:])
