"""Where a group starts, what it has acknowledged, and the operator's changes to that."""

import shlex
from datetime import UTC, datetime, timedelta

import pytest
import trio
from support import find_leader, read_all, take, until, until_all_follow

import mqcluster
from mqcluster.cluster.leader.coordinator import Coordinator
from tests.cluster.groups.members import feed, fill, numbers, owed


async def acknowledge(subscription, messages):
    for message in messages:
        message.ack()
    await subscription.commit()


async def test_scattered_acknowledgements_survive_a_failover_and_a_restart(group):
    async with mqcluster.connect(group.addresses) as client:
        await fill(client, 40, queues=4)
        async with client.subscribe("t", group="g") as subscription:
            messages = await take(subscription, 40)
            await acknowledge(subscription, [message for message in messages[::-1] if int(message.body) % 3])
        await group.stop(await find_leader(client), abruptly=True)
        assert await owed(client) == list(range(0, 40, 3))
        await group.restart()
        assert await owed(client) == list(range(0, 40, 3))
        assert (await client.admin.group("g")).lag == 14


async def test_a_failover_moves_no_message_and_repeats_none(group, monkeypatch):
    async with mqcluster.connect(group.addresses) as client:
        await client.admin.create_topic("t", 4)
        await until_all_follow(client)
        async with client.subscribe("t", group="g") as first, client.subscribe("t", group="g") as second:
            await fill(client, 8, queues=4)
            held = await take(first, 4), await take(second, 4)
            subscription_for = Coordinator._subscription_for

            async def second_is_late(self, request, deadline):
                await trio.sleep(0.3 if request.member.member_id == second.member_id else 0)
                return await subscription_for(self, request, deadline)

            monkeypatch.setattr(Coordinator, "_subscription_for", second_is_late)
            await group.stop(await find_leader(client), abruptly=True)
            assert await owed(client) == []
            await fill(client, 4, queues=4)
            for subscription, messages in zip((first, second), held, strict=True):
                await acknowledge(subscription, messages)  # late, if a message had left and come back
                assert [message.offset for message in await take(subscription, 2)] == [2, 2]


async def test_a_new_group_starts_where_it_is_told_and_a_stored_position_wins(client):
    await fill(client, 2)
    await trio.sleep(0.02)
    await client.send("t", "2")
    moment = (await read_all(client, "t"))[2].stored_at
    assert await owed(client, "early") == [0, 1, 2]
    assert await owed(client, "timed", start=moment) == [2]
    assert await owed(client, "late", start="latest") == []
    await client.send("t", "3")
    assert await owed(client, "late", start="earliest") == [3]
    assert await owed(client, "early", start="latest") == [0, 1, 2, 3]


async def test_a_reset_finds_the_start_of_a_batch_and_replays_nothing_for_a_future_time(client):
    await fill(client, 2)
    await trio.sleep(0.02)
    await client.send_batch("t", ["2", "3", "4"])
    await client.admin.update_group("g")
    moment = (await read_all(client, "t"))[3].stored_at
    future = datetime.now(UTC) + timedelta(days=1)
    for to, expected in [(moment, [2, 3, 4]), (future, []), ("earliest", [0, 1, 2, 3, 4]), ("latest", [])]:
        await client.admin.reset_group("g", "t", to)
        assert await owed(client) == expected


async def test_a_reset_rewinds_a_running_member_and_voids_what_it_held(client):
    await fill(client, 3)
    async with client.subscribe("t", group="g") as subscription:
        *done, held = await take(subscription, 3)
        await acknowledge(subscription, done)
        await client.admin.reset_group("g", "t", "earliest")
        with pytest.raises(mqcluster.Conflict, match="had lost some messages"):
            await acknowledge(subscription, [held])
        assert numbers(await take(subscription, 3)) == [0, 1, 2]


async def test_a_filter_skips_for_good_and_matches_whole_tags(client):
    await client.admin.create_topic("t", 1)
    tags = ["Aa", "BB", None, "A", "Aa", "c", "BB"]
    await client.send_batch("t", [mqcluster.Outgoing(str(n), tag=tag) for n, tag in enumerate(tags)])
    await client.send("t", "7", properties={"n": "10"})
    seen = []
    await client.consume("t", seen.append, group="g", tags="Aa || c", prefetch=2, idle=0)
    assert numbers(seen) == [0, 4, 5]
    assert (await client.admin.group("g")).lag == 0
    assert await owed(client, "sql", where="n > 9 OR TAGS = 'BB'") == [1, 6, 7]


async def test_a_filter_at_the_size_limit_is_served(client):
    await fill(client, 1, tag="7")
    assert await owed(client, tags="||".join(map(str, range(840)))) == [0]
    assert await owed(client, "sql", where="TAGS IN(" + "1," * 2000 + "7)") == [0]


async def test_another_filter_is_refused_until_the_group_is_changed(client):
    await fill(client, 1, tag="$x")
    assert await owed(client, tags="$x || b") == await owed(client, tags="b||$x") == [0]
    where = "TAGS = '$x'"
    with pytest.raises(mqcluster.Conflict, match=r"\$x \|\| b.*TAGS = '\$x'") as refusal:
        await owed(client, where=where)
    assert str(refusal.value).endswith(f"--where {shlex.quote(where)}")
    await client.admin.update_group("g", topic="t", where=where)
    assert await owed(client, where=where) == [0]


async def test_broadcast_members_have_their_own_positions_filters_and_retries(client):
    await fill(client, 2, tag="a")
    await client.send("t", "2", tag="b")
    await client.admin.update_group("g", retry_delays=[0])
    async with client.subscribe("t", group="g", broadcast="one") as one:
        first, *rest = await take(one, 3)
        first.retry()
        await acknowledge(one, rest)
        assert [(message.body, message.attempt) for message in await take(one, 1)] == [(b"0", 2)]
        assert await owed(client, broadcast="two") == [0, 1, 2]
        assert await owed(client, broadcast="three", tags="b") == [2]
    assert await owed(client, broadcast="one") == [0]


async def test_a_deleted_topic_takes_its_offsets_timers_retries_and_dead_letters(client):
    await fill(client, 3)
    await client.send("t", "9", delay=3600)
    async with client.subscribe("t", group="g") as subscription:
        dead, retried, done = await take(subscription, 3)
        for message, max_retries in ((dead, 0), (retried, 1)):
            await client.admin.update_group("g", max_retries=max_retries, retry_delays="1h")
            message.retry()
            await acknowledge(subscription, [done])
    info = await feed(client)
    assert (info.retrying, info.dead_letters) == (1, 1)
    assert (await client.admin.schedule_status())[0].waiting == 2
    await client.admin.delete_topic("t")
    assert (await client.admin.group("g")).feeds == ()
    assert (await client.admin.schedule_status())[0].waiting == 0
    await fill(client, 2)
    assert await owed(client) == [0, 1]
    assert await client.admin.dead_letters("g") == []
    assert (await feed(client)).lag == 2


async def test_a_running_member_moves_to_a_new_topic_and_its_old_messages_settle_nothing_there(client):
    await fill(client, 2)
    await client.admin.update_group("g", max_retries=0)
    async with client.subscribe("t", group="g") as subscription:
        old = await take(subscription, 2)
        await client.admin.delete_topic("t")
        await until(lambda: not subscription.topic_exists)
        await fill(client, 2)
        assert numbers(await take(subscription, 2)) == [0, 1]
        old[0].retry()
        with pytest.raises(mqcluster.Conflict):
            await acknowledge(subscription, old)
    assert await owed(client) == [0, 1]


async def test_a_group_is_deleted_only_without_members_and_then_starts_afresh(client):
    await fill(client, 2)
    await client.admin.update_group("g", retry_delays="1h")
    async with client.subscribe("t", group="g") as subscription:
        first, second = await take(subscription, 2)
        first.retry()
        second.ack()
        with pytest.raises(mqcluster.Conflict, match="live members"):
            await client.admin.delete_group("g")
    await client.admin.delete_group("g")
    assert await client.admin.groups() == []
    assert (await client.admin.schedule_status())[0].waiting == 0
    assert await owed(client) == [0, 1]
