"""What several cases do."""

import resource
from contextlib import asynccontextmanager

import trio

import mqcluster
from benchmarks.bench import BenchError
from benchmarks.ours.group import POLL_S
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES
from mqcluster.protocol.net.handshake import connect_to

TOPIC = "stress"
GROUP = "g"
# On a slow link, so many of the bystander's sends may always be under way. It makes 20 a second.
_UNDER_WAY = 4


async def for_each(items, action, at_once=100):
    """Await `action(item)` for every item, with that many under way at a time."""
    items = iter(items)

    async def work():
        for item in items:
            await action(item)

    async with trio.open_nursery() as nursery:
        for _ in range(at_once):
            nursery.start_soon(work)


async def take(subscription, count):
    """Wait for this many messages, and return them unacknowledged."""
    messages = []
    while len(messages) < count:
        messages += await subscription.receive(limit=count - len(messages))
    return messages


async def read(client, count, **options):
    """Return the topic's first messages. In a group, they are acknowledged."""
    async with client.subscribe(options.pop("topic", TOPIC), **options) as subscription:
        messages = []
        while len(messages) < count:
            some = await subscription.receive(limit=count - len(messages))
            for message in some if "group" in options else ():
                message.ack()
            messages += some
        return messages


async def until(condition):
    """Wait until `await condition()` is true."""
    while not await condition():  # noqa: ASYNC110
        await trio.sleep(0.1)


async def caught_up(client, brokers=3):
    """Wait until every broker votes, and has all that the log had at the call. Return the group's status.

    One that stays within the last few entries for a second has, since the bystander adds more than that.
    """
    near_since = trio.current_time()
    while True:
        (status,) = await client.admin.status()
        voters = [member for member in status.members if member.role in ("leader", "follower")]
        lags = [member.lag for member in voters if member.lag is not None]
        if not len(lags) == len(status.members) == brokers or max(lags) > _UNDER_WAY:
            near_since = trio.current_time()
        elif not max(lags) or trio.current_time() > near_since + 1:
            return status
        await trio.sleep(POLL_S)


async def expect_refusal(what, error_type, attempt):
    try:
        await attempt
    except error_type:
        return
    raise BenchError(f"{what}: expected {error_type.__name__}, but it was accepted")


async def send_keyed_batch(scene):
    """Send the most messages that a batch can have, each with a key and 8 properties. Return how many."""
    count = scene.bench.count(MAX_BATCH_MESSAGES)
    messages = [
        mqcluster.Outgoing(str(number), "tag", [f"key-{number}"], {f"p{n}": str(number % 1000 + n) for n in range(8)})
        for number in range(count)
    ]
    await scene.client.send_batch(TOPIC, messages)
    return count


async def lag_of(client):
    return (await client.admin.group(GROUP)).lag


async def leader_of(scene):
    (status,) = await scene.client.admin.status()
    return status.leader


@asynccontextmanager
async def bare_connection(address):
    """Log in, for requests that the library would not make."""
    async with connect_to(address, load_credentials()) as (connection, _):
        yield connection


def allow_many_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
