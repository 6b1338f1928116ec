"""What the tests of consumer groups share."""

from contextlib import asynccontextmanager
from functools import partial

import trio
from support import PATIENCE_S, until

from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.groups import STAYING, JoinInfo
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.members import Acknowledge, Claim, Heartbeat, Poll, Receipt
from mqcluster.protocol.util import ranges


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


async def holdings(client):
    """Return how many messages each member holds."""
    info = await feed(client)
    return dict(zip(info.members, info.held, strict=True))


class SlowJobs:
    """A handler whose jobs each run until the test ends them."""

    def __init__(self):
        self.running = {}

    async def __call__(self, message):
        self.running[int(message.body)] = ended = trio.Event()
        await ended.wait()

    def end(self, number):
        self.running.pop(number).set()

    def start_member(self, nursery, client, topic="t", **options):
        nursery.start_soon(partial(client.consume, topic, self, group="g", drain_timeout=0, **options))


def shorten_leases(monkeypatch, lease_s=1.2):
    """Have a member count as silent after this long."""
    for module in ("cluster.leader.sharing.liveness", "client.consumer.member"):
        monkeypatch.setattr(f"mqcluster.{module}.SYNC_PERIOD_S", lease_s / 6)
    monkeypatch.setattr("mqcluster.client.consumer.member.MEMBER_LEASE_S", lease_s * 0.7)
    monkeypatch.setattr("mqcluster.cluster.leader.sharing.liveness.LEASE_S", lease_s)
    monkeypatch.setattr("mqcluster.cluster.leader.sharing.liveness._CHECK_S", 0.05)


def offsets_in(named):
    return [offset for each in named for start, end in ranges.pairs(each.bounds) for offset in range(start, end)]


class BareMember:
    """A member of `g` that sends just what a test tells it to, on a connection of its own."""

    def __init__(self, connection, name, session=0, **options):
        self.connection = connection
        self.name = name
        self.session = session
        self.join = JoinInfo("g", "t", "", name, "tags", "*", 0, STAYING, **options)
        self.polls = 0

    async def ask(self, request):
        with trio.fail_after(PATIENCE_S):
            return await self.connection.ask(request)

    def heartbeat(self, state=STAYING, claim=None):
        return Heartbeat(self.join._replace(state=state), self.session, claim)

    async def sync(self, state=STAYING, claimed=()):
        """Return what the leader says that it holds, if it had to ask."""
        reply = await self.ask(self.heartbeat(state))
        if reply.sync_id:
            reply = await self.ask(self.heartbeat(state, Claim(reply.sync_id, tuple(claimed))))
        if state == STAYING:
            self.feed_id = reply.subscription_id
            self.session = reply.session
        return reply.held

    async def poll(self, credit, *, with_receipt=True, **options):
        self.polls += 1
        reply = await self.ask(Poll(self.feed_id, self.name, self.session, self.polls, credit, 0.0, **options))
        if reply.leased:
            self.epoch = reply.leased[0].epoch
        if with_receipt:
            await self.ask(Receipt(self.feed_id, self.name, self.session, self.polls, is_wanted=True))
        return reply

    async def settle(self, failures=(), acks=(), **parts):
        """Return what became of each failure, and whether an acknowledgement was late."""
        reply = await self.ask(Acknowledge(self.feed_id, self.name, self.session, failures, acks, **parts))
        assert not reply.is_postponed
        return reply.failure_results, reply.was_late


@asynccontextmanager
async def bare_member(broker, name="bare", *, claimed=(), **options):
    async with connect_to(broker.address, load_credentials()) as (connection, _):
        member = BareMember(connection, name, **options)
        member.held = await member.sync(claimed=claimed)
        yield member
