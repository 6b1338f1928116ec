"""Connections that stop carrying bytes without closing, as when a firewall or a NAT forgets them."""

import time
from itertools import permutations

import trio

from faultsuite.checkers.stalls import next_progress
from faultsuite.cluster import CLIENTS
from faultsuite.nemeses.network import on_links
from faultsuite.nemeses.scene import Layer, nemesis

_POLL_S = 0.1


@nemesis(Layer.NETWORK, alone=True)
async def stall_links(scene):
    """Stall every connection among the brokers, clients and name servers, until the `steady` clients have gone on.

    New connections work. Any other fault would close the old ones, and so do the clients' job for them.
    """
    cluster = scene.group.cluster
    steady = cluster.workloads["steady"]

    def have_gone_on(since):
        return all(next_progress(steady.history.of(steady.name), since).values())

    began = time.time()
    await cluster.until("the steady clients to be at work", lambda: have_gone_on(began))
    servers = [address for part in (*cluster.groups, cluster.name_servers) for address in part.members]
    with on_links(scene, "stalled", permutations([*servers, *CLIENTS], 2), time.monotonic()):
        stall = steady.history.begin(steady.name, "suite", "stall", limit_s=cluster.pause_limit_s)
        with trio.move_on_after(cluster.pause_limit_s):
            while not have_gone_on(stall.start):  # noqa: ASYNC110 - the history has no events
                await trio.sleep(_POLL_S)
        stall.finish()
        yield f"every connection that was open, for {stall.end - stall.start:.1f} s"
