"""The slow tests that go with tests/client/test_failover.py."""

import shutil
from collections import defaultdict

import trio
from support import find_leader, read_all, until

import mqcluster
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses


def by_key(messages):
    numbers = defaultdict(list)
    for message in messages:
        numbers[message.shard_key].append(int(message.body))
    return numbers


async def test_killed_leaders_under_load_leave_each_message_once_and_in_order_for_its_key(tmp_path):
    counts = {"put": 0, "send": 0}
    receipts = []
    seen = []
    stop = trio.Event()

    async def put(client):
        async with client.producer() as producer:
            while not stop.is_set():
                for _ in range(50):
                    await producer.put("t", (b"%d" % counts["put"]).ljust(200), shard_key=f"k{counts['put'] % 5}")
                    counts["put"] += 1
                await trio.sleep(0.001)

    async def send(client):
        while not stop.is_set():
            receipts.append(await client.send("t", b"%d" % counts["send"], shard_key="sent"))
            counts["send"] += 1

    async def read(client):
        async with client.subscribe("t") as subscription:
            async for message in subscription:
                seen.append(message)

    with LocalGroup(tmp_path / "group", free_addresses(3)) as group:
        async with mqcluster.connect(group.addresses[0]) as client, trio.open_nursery() as readers:
            readers.start_soon(read, client)
            async with trio.open_nursery() as senders:
                senders.start_soon(put, client)
                senders.start_soon(send, client)
                for _ in range(2):
                    await until(lambda goal=counts["send"] + 20: counts["send"] > goal)
                    group.kill(leader := await find_leader(client))
                    await until(lambda goal=counts["send"] + 20: counts["send"] > goal)
                    group.start(leader)
                stop.set()
            stored = await read_all(client, "t")
            await until(lambda: len(seen) >= len(stored))
            readers.cancel_scope.cancel()
    shutil.rmtree(group.root)
    expected = {f"k{key}": list(range(key, counts["put"], 5)) for key in range(5)}
    assert by_key(stored) == by_key(seen) == {**expected, "sent": list(range(counts["send"]))}
    assert [(m.id, m.offset) for m in stored if m.shard_key == "sent"] == [(r.id, r.offset) for r in receipts]
