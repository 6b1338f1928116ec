"""Partitions, and links that are slow or keep breaking."""

from itertools import permutations, product

import trio

from faultsuite.cluster import CLIENTS
from faultsuite.nemeses.scene import Layer, nemesis
from faultsuite.seams.switches import POLL_S

_ELECTION_S = 3


def on_links(scene, switch, links, value=True):
    return scene.group.switches.throw({(switch, *link): value for link in links})


def split(scene, left, right):
    return scene.group.cluster.hosts.cut([*product(left, right), *product(right, left)])


@nemesis(Layer.NETWORK)
async def partition_halves(scene):
    """Each side keeps one client."""
    brokers = scene.shuffled()
    half = len(brokers) // 2
    left = [*brokers[:half], CLIENTS[0]]
    right = [*brokers[half:], CLIENTS[1]]
    with split(scene, left, right):
        yield f"{scene.names(left)} | {scene.names(right)}"


@nemesis(Layer.NETWORK)
async def partition_bridge(scene):
    """Two sides that only one broker can both reach."""
    *brokers, bridge = scene.shuffled()
    half = len(brokers) // 2
    with split(scene, brokers[:half], brokers[half:]):
        yield f"{scene.names(brokers[:half])} | {scene.names([bridge])} | {scene.names(brokers[half:])}"


@nemesis(Layer.NETWORK)
async def partition_one_way(scene):
    few = scene.minority()
    rest = [node for node in (*scene.group.members, CLIENTS[0]) if node not in few]
    sources, sinks = scene.rng.choice([(few, rest), (rest, few)])
    with scene.group.cluster.hosts.cut(product(sources, sinks)):
        yield f"nothing from {scene.names(sources)} reaches {scene.names(sinks)}"


@nemesis(Layer.NETWORK)
async def isolate_leader(scene):
    """The clients still reach it, and the others get the time to replace it."""
    leader, *others = scene.shuffled(leader_first=True)
    with split(scene, [leader], others):
        with trio.move_on_after(_ELECTION_S):
            await scene.group.until_deposed(leader)
        yield scene.names([leader])


@nemesis(Layer.NETWORK)
async def slow_links(scene):
    delay_s = scene.rng.choice([0.02, 0.1, 0.5])
    with on_links(scene, "delay_s", permutations([*scene.group.members, *CLIENTS], 2), delay_s):
        yield f"up to {delay_s * 1000:g} ms on every link"


@nemesis(Layer.NETWORK)
async def reset_links(scene):
    odds = scene.rng.choice([0.03, 0.1])
    with on_links(scene, "reset_odds", permutations([*scene.group.members, *CLIENTS], 2), odds):
        yield f"{odds:.0%} of the reads on every link end it"


@nemesis(Layer.NETWORK)
async def lose_replies(scene):
    """Requests get through, but their replies are held and then lost, so the clients must send them again."""
    links = list(product(scene.group.members, CLIENTS))
    with on_links(scene, "reset_odds", links, 1):
        with on_links(scene, "cut", links):
            yield "from every broker to every client"
        await trio.sleep(5 * POLL_S)
