"""Chooses the faults and paces them: inject up to three, hold, heal, and wait until sends work again."""

import time
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import trio

from faultsuite.history import Fault
from faultsuite.nemeses.scene import Scene

# From less than an election timeout to more than a link may stay silent.
_HOLDS_S = (0.2, 0.5, 0.5, 0.8, 0.8, 1.2, 1.2, 1.6, 3.5)
_CALM_S = 0.2


def plan_rounds(nemeses, rng):
    """Deal from a shuffled deck for ever, so that each nemesis has its turn before any has another."""
    while True:
        deck = rng.sample(nemeses, len(nemeses))
        while deck:
            hand = [deck.pop()]
            size = rng.choice([1, 2, 2, 3])
            for other in list(deck):
                fits = all(other.layer != held.layer and not (other.alone or held.alone) for held in hand)
                if fits and len(hand) < size:
                    hand.append(other)
                    deck.remove(other)
            yield sorted(hand, key=lambda nemesis: nemesis.layer)


async def run_rounds(cluster, history, nemeses, seed, *, until, faults, hold_s=None):
    """Inject faults until there have been `faults` of them, or trio's clock reaches `until`."""
    rng = Random(f"{seed} rounds")
    for number, hand in enumerate(plan_rounds(nemeses, rng)):
        if len(history.faults) >= faults or trio.current_time() >= until:
            return
        layers = {nemesis.layer for nemesis in hand}
        own_rng = Random(f"{seed} round {number}")
        group = own_rng.choice(cluster.groups)
        scene = Scene(group, own_rng, await group.leader(), layers)
        await _play(scene, history, hand, hold_s or rng.choice(_HOLDS_S))
        await trio.sleep(_CALM_S)


async def _play(scene, history, hand, hold_s):
    """The time to recover counts from the end of the hold, and so includes restarts and runs alongside repairs."""
    first = len(history.faults)

    async def time_recovery():
        healed = time.time()
        for fault in history.faults[first:]:
            fault.healed = healed
        await scene.group.until_writable()
        for fault in history.faults[first:]:
            fault.recovered = time.time()

    async with trio.open_nursery() as nursery, AsyncExitStack() as stack:
        for nemesis in hand:
            await stack.enter_async_context(_recorded(nemesis, scene, history))
            await trio.sleep(scene.rng.uniform(0, 0.3) if nemesis is not hand[-1] else hold_s)
        nursery.start_soon(time_recovery)


@asynccontextmanager
async def _recorded(nemesis, scene, history):
    history.faults.append(fault := Fault(nemesis.name, time.time()))
    async with nemesis.inject(scene) as fault.description:
        yield
