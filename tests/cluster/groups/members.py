"""What the tests of consumer groups share."""

from contextlib import asynccontextmanager

import trio
from support import PATIENCE_S, until

from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.groups import STAYING, JoinInfo
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.members import Acknowledge, Heartbeat


def numbers(messages):
    return [int(message.body) for message in messages]


async def fill(client, count, queues=1, **options):
    """Create topic `t`, with the bodies 0 to `count - 1` dealt out over its queues."""
    await client.admin.create_topic("t", queues)
    receipts = []
    for queue in range(min(queues, count)):
        receipts += await client.send_batch("t", map(str, range(queue, count, queues)), queue=queue, **options)
    return receipts


async def owed(client, group="g", idle=0, **options):
    """Return the bodies that a new member gets now. It acknowledges none."""
    with trio.fail_after(PATIENCE_S):
        async with client.subscribe("t", group=group, idle=idle, **options) as subscription:
            return sorted([int(message.body) async for message in subscription])


async def feed(client, group="g"):
    return (await client.admin.group(group)).feeds[0]


async def until_feed(client, condition):
    async def holds():
        return condition(info := await feed(client)) and info

    return await until(holds)


async def until_shared(client, *subscriptions):
    """Wait until these members own all the queues evenly. Return each queue's owner."""

    def even(info):
        owners = [queue.owner for queue in info.queues]
        shares = [owners.count(subscription.member_id) for subscription in subscriptions]
        return sum(shares) == len(owners) and max(shares) - min(shares) <= 1

    return [queue.owner for queue in (await until_feed(client, even)).queues]


class BareMember:
    """A member of `g` that sends just what a test tells it to, on a connection of its own."""

    def __init__(self, connection, name):
        self.connection, self.name = connection, name

    async def ask(self, request):
        with trio.fail_after(PATIENCE_S):
            return await self.connection.ask(request)

    def heartbeat(self, state=STAYING):
        return Heartbeat(JoinInfo("g", "t", "", self.name, "tags", "*", 0, state), known=None, wait_s=2.0)

    async def sync(self, state=STAYING):
        reply = await self.ask(self.heartbeat(state))
        self.feed_id, self.grants = reply.subscription_id, reply.assignments

    async def settle(self, failures=(), acks=(), trials=(), releases=()):
        """Return what became of each failure, and the queues that were refused."""
        reply = await self.ask(Acknowledge(self.feed_id, self.name, failures, acks, trials, releases))
        return reply.failure_results, reply.refused_queues


@asynccontextmanager
async def bare_member(broker, name="bare"):
    async with connect_to(broker.address, load_credentials()) as (connection, _):
        member = BareMember(connection, name)
        await member.sync()
        yield member
