"""What operators do, and a disk that fills, with real brokers."""

import pytest
import trio
from faultsuite.cluster import open_group
from faultsuite.run import Plan, run

import mqcluster


async def assert_unnoticed(tmp_path, scenario):
    # A call that waits long enough always has an answer here; the shortest waits are a fifth of this.
    summary = await run(Plan(tmp_path, timeout_s=150), scenario)
    assert summary.valid, str(summary)
    for kind in ("queue: send", "queue: put", "timers: send", "timers: put"):
        counts = summary.operations[kind]
        assert counts["ok"] > 0 and counts["failed"] == counts["unknown"] == 0, str(summary)


async def test_three_brokers_grow_to_five_and_shrink_to_three_with_no_failed_send(tmp_path):
    async def scenario(group):
        initial_members = set(group.members)
        group.add()
        group.add()
        await group.until_whole()
        assert len((await group.status()).members) == 5
        await group.remove(await group.leader())
        await group.remove(min(initial_members.intersection(group.members)))
        await group.until_whole()
        assert len((await group.status()).members) == 3

    await assert_unnoticed(tmp_path, scenario)


async def test_a_rolling_restart_fails_no_send(tmp_path):
    async def scenario(group):
        for broker in group.members:
            await group.stop(broker)
            await trio.sleep(0.2)
            group.start(broker)
            await group.until_whole()

    await assert_unnoticed(tmp_path, scenario)


async def test_full_disks_refuse_sends_once_they_are_a_majority_and_reading_goes_on(tmp_path):
    async with open_group(tmp_path, 3) as group:
        client = group.client
        first = await group.leader()
        second = min(set(group.members) - {first})

        async def are_both_full():
            return sum(member.disk_full for member in (await group.status()).members) == 2

        with group.switches.throw({("disk_nearly_full", first): True}):
            await group.until_deposed(first)
            await client.send("t", b"one is full")
            timer = await client.send("t", b"cancelled", delay=3600)
            await client.send("t", b"released", delay=1)
            with group.switches.throw({("disk_nearly_full", second): True}):
                await group.retry("the leader to know", are_both_full)
                with pytest.raises(mqcluster.DiskFull, match=second):
                    await client.send("t", b"refused")
                await client.cancel(timer.id)
                async with client.subscribe("t") as subscription:
                    assert [(await anext(subscription)).body for _ in range(2)] == [b"one is full", b"released"]
        await group.until_writable()
        await client.send("t", b"there is room again")
        assert (await client.admin.topic("t")).messages == 3


async def test_a_broker_stops_at_a_failed_fsync_without_acknowledging(tmp_path):
    async with open_group(tmp_path, 1) as group:
        (broker,) = group.members
        await group.client.send("t", b"kept")
        with group.switches.throw({("fail_sync", broker): True}):
            with pytest.raises((mqcluster.UnknownOutcome, mqcluster.Unavailable)):
                await group.client.send("t", b"never acknowledged", timeout=0.5)
            await group.until("the broker to exit", group.crashes)
        assert group.crashes() == {broker: 1}
        assert "Input/output error" in group.log_file(broker).read_text()
