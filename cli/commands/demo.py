"""`mqcluster demo`: sending through a failover, and checking that nothing is lost."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import trio

from mqcluster.cli.io.terminal import say, show
from mqcluster.cli.options import examples
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.cli.runtime.supervision import supervise
from mqcluster.client.client import Client, connect
from mqcluster.protocol.errors import Error, Unavailable
from mqcluster.protocol.net.address import free_addresses

_TOPIC = "orders"
_MESSAGES = 50_000
_CUSTOMERS = 100


class Order(NamedTuple):
    """A message of the demo."""

    customer: str | None  # its shard key
    body: bytes


@click.command(epilog=examples("mqcluster demo"))
def demo() -> None:
    """Start three brokers, send orders while the leader is killed, check that all come back, and clean up."""
    trio.run(_run)


async def _run() -> None:
    sent = [Order(f"customer-{number % _CUSTOMERS}", b"order %d" % number) for number in range(_MESSAGES)]
    async with until_signalled() as scope:
        with tempfile.TemporaryDirectory(prefix="mqcluster-demo-") as root:
            group = LocalGroup(Path(root), free_addresses(3))
            say(f"Starting three brokers: {', '.join(group.addresses)}")
            async with supervise(group), connect(group.servers) as client:
                await _send_through_a_kill(client, group, sent)
                say("Reading them back from the two brokers that are left.")
                async with client.subscribe(_TOPIC, idle=0.2, timeout=30) as messages:
                    received = [Order(message.shard_key, message.body) async for message in messages]
    if scope.cancelled_caught:
        raise click.Abort
    say("Stopped the brokers, and deleted their data.")
    if _by_customer(received) != _by_customer(sent):
        raise Error(f"the {len(received):,} orders that came back differ from the {len(sent):,} sent. Report this.")
    show(f"OK: all {len(received):,} orders came back, once each, and in order for each customer.")


async def _send_through_a_kill(client: Client, group: LocalGroup, orders: Sequence[Order]) -> None:
    leader = await _leader(client)
    say(f"Sending {len(orders):,} orders of {_CUSTOMERS} customers to the leader, {leader}.")
    async with client.producer() as producer:
        for count, (customer, body) in enumerate(orders, 1):
            await producer.put(_TOPIC, body, shard_key=customer)
            if count == len(orders) // 4:
                await producer.flush()
            elif count == len(orders) * 3 // 4:
                group.kill(leader)
                say(f"Killed it, with {producer.stored:,} orders acknowledged and {count - producer.stored:,} waiting.")
    say(f"{await _leader(client)} took over, and all {producer.stored:,} orders are acknowledged.")


async def _leader(client: Client) -> str:
    (status,) = await client.admin.status()
    if status.leader is None:
        raise Unavailable("the group has no leader. The machine may be overloaded; try again.")
    return status.leader


def _by_customer(orders: Sequence[Order]) -> dict[str | None, list[bytes]]:
    bodies = defaultdict(list)
    for customer, body in orders:
        bodies[customer].append(body)
    return bodies
