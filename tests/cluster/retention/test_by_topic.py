"""Topics with retentions of their own, and what one topic can no longer do to another."""

from datetime import timedelta

import pytest
import trio
from support import lone_broker, read_all, read_bodies, take, until

import mqcluster
from mqcluster.cluster.leader.retention.fair_share import over_fair_share
from mqcluster.storage.queues import BATCH_OVERHEAD_BYTES
from tests.cluster.retention.cutting import (
    SEGMENT_BYTES,
    SHORT_S,
    fill,
    log_files_bytes,
    quick_cuts,  # noqa: F401
    service_of,
)

LIMIT_BYTES = 8 * SEGMENT_BYTES
BODY = bytes(SEGMENT_BYTES // 8)
HOUR_S = 3600


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
async def limited(tmp_path):
    async with lone_broker(tmp_path / "broker", retention_bytes=LIMIT_BYTES) as broker:
        yield broker


async def usage_of(client, topic):
    return (await client.admin.topic(topic)).shares[0].usage


async def until_holds(client, topic, bodies):
    async def holds():
        return await read_bodies(client, topic) == bodies

    await until(holds)


async def abandon(client, topic):
    """Read a topic once as the group `debug`, and leave."""
    await client.send(topic, b"looked at")
    async with client.subscribe(topic, group="debug", start="earliest") as messages:
        await take(messages, 1)


async def until_refused(client, topic):
    with pytest.raises(mqcluster.DiskFull) as refusal, trio.fail_after(30):
        while True:
            await client.send(topic, BODY)
            await trio.sleep(0.003)
    return str(refusal.value)


async def until_log_is_within(client, size_bytes):
    async def is_within():
        return (await client.admin.status())[0].log_bytes <= size_bytes

    await until(is_within)


async def test_a_flood_deletes_only_its_own_messages_and_says_so(limited, caplog):
    client = limited.client
    audit = []
    for number in range(20):
        audit.append(await client.send("audit", b"%d" % number, queue=0))
        await fill(client, 1, "flood")
    await until_log_is_within(client, LIMIT_BYTES)
    assert [(m.id, m.offset) for m in await read_all(client, "audit")] == [(r.id, r.offset) for r in audit]
    flood = await client.admin.topic("flood")
    assert flood.shares[0].usage.deleted_early == 80 - flood.messages > 0
    assert service_of(limited).metrics().counters.deleted_early_messages == 80 - flood.messages
    assert "messages of topic 'flood' before their time" in caplog.text and "'audit'" not in caplog.text


async def test_a_flood_of_tiny_sends_is_charged_what_it_takes_of_the_log(tmp_path):
    async with lone_broker(tmp_path / "broker", retention_bytes=SEGMENT_BYTES) as broker:
        client = broker.client
        await client.send_batch("audit", [bytes(1000)] * 10)
        for _ in range(1000):
            await client.send("flood", b"", queue=0)
        await until_log_is_within(client, SEGMENT_BYTES)
        assert len(await read_all(client, "audit")) == 10
        assert (await usage_of(client, "flood")).deleted_early > 0


async def test_released_timers_do_not_count_twice_against_their_topics_limit(clock, broker, client):
    await client.admin.create_topic("t", 1, retention="forever", retention_size=10 * len(BODY))
    for _ in range(7):
        await client.send("t", BODY, delay=HOUR_S)
    retention = service_of(broker).leader.retention
    await until(lambda: retention.usage.size_bytes("t") > 7 * len(BODY))
    async with retention.usage._counting:  # so the last count still has them as waiting
        clock.jump(HOUR_S)
        await until_holds(client, "t", [BODY] * 7)
        assert 7 * len(BODY) < retention.usage.size_bytes("t") < 8 * len(BODY)
        await trio.sleep(0.2)
    assert (await usage_of(client, "t")).deleted_early == 0


@pytest.mark.parametrize("case", ["released timers", "cancelled timers", "tiny messages", "deleted topic"])
async def test_all_that_a_topic_has_left_in_the_log_goes_with_its_messages(clock, broker, client, case):
    await client.send("kept", b"first")
    await client.admin.create_topic("t", 1, retention=None if case == "deleted topic" else SHORT_S)
    if case == "tiny messages":
        while service_of(broker).node.log.last.end < 4 * SEGMENT_BYTES:
            async with trio.open_nursery() as nursery:
                for _ in range(200):
                    nursery.start_soon(client.send_batch, "t", [b""])
    else:
        timers = [await client.send("t", BODY, delay=HOUR_S) for _ in range(64)]
        usage = service_of(broker).leader.retention.usage
        await until(lambda: usage.size_bytes("t") > LIMIT_BYTES)
    if case == "released timers":
        clock.jump(HOUR_S)
    elif case == "cancelled timers":
        for timer in timers:
            await client.cancel(timer.id)
        await client.send("t", b"expires")
    elif case == "deleted topic":
        await client.admin.delete_topic("t")
    await until_log_is_within(client, 2 * SEGMENT_BYTES)
    assert await read_bodies(client, "kept") == [b"first"]


async def test_a_forgotten_group_keeps_only_what_it_is_owed(limited, tmp_path):
    client = limited.client
    await abandon(client, "clicks")
    for _ in range(20):
        await client.send("clicks", b"owed")
        await fill(client, 1, "orders")
    await until_log_is_within(client, LIMIT_BYTES)
    await until(lambda: log_files_bytes(tmp_path / "broker") <= LIMIT_BYTES + 3 * SEGMENT_BYTES)
    assert (await read_bodies(client, "clicks", group="debug")).count(b"owed") == 20


async def test_a_forgotten_group_that_fills_the_log_stops_only_its_own_topic(limited):
    client = limited.client
    await client.send("orders", b"first", queue=0)
    await abandon(client, "clicks")
    refusal = await until_refused(client, "clicks")
    assert "topic 'clicks' has more than its share" in refusal and "mqcluster group delete 'debug'" in refusal
    usage = await usage_of(client, "clicks")
    assert (usage.refuses_sends, usage.held_by.group, usage.deleted_early) == (True, "debug", 0)
    assert (await client.admin.status())[0].largest_topics[0] == usage

    async def send(topic):
        try:
            await client.send(topic, b"together", queue=0)
        except mqcluster.DiskFull:
            refused.append(topic)

    refused = []
    async with trio.open_nursery() as nursery:  # so that they share requests
        for topic in ["clicks", "orders"] * 5:
            nursery.start_soon(send, topic)
    assert refused == ["clicks"] * 5
    assert await read_bodies(client, "orders") == [b"first"] + [b"together"] * 5

    await fill(client, 8, "orders")
    await until_log_is_within(client, usage.size_bytes + LIMIT_BYTES // 4)


async def test_one_topic_is_kept_for_30_days_one_for_an_hour_and_one_for_ever(clock, broker):
    client = broker.client
    retentions = {"hour": HOUR_S, "default": None, "month": timedelta(days=30), "always": "forever"}
    for topic, retention in retentions.items():
        await client.admin.create_topic(topic, retention=retention)
        await client.send(topic, b"old")
    left = list(retentions)
    for hours in (2, 72, 30 * 24):
        clock.jump(hours * HOUR_S)
        await until_holds(client, left.pop(0), [])
        await service_of(broker).leader.retention.expiry._expire_once()
        assert [await read_bodies(client, topic) for topic in left] == [[b"old"]] * len(left)
    await client.admin.update_topic("always", retention="default")
    await until_holds(client, "always", [])


async def test_a_topic_at_its_own_limit_loses_its_oldest_messages_or_else_refuses_sends(client):
    await client.admin.create_topic("capped", 3, retention="forever", retention_size=10 * len(BODY))
    ids = [(await client.send("capped", BODY)).id for _ in range(30)]

    async def is_within():
        return (await usage_of(client, "capped")).size_bytes <= 10 * len(BODY)

    await until(is_within)
    kept = {message.id for message in await read_all(client, "capped")}
    assert len(kept) >= 7 and kept == set(ids[-len(kept) :])

    await client.admin.update_group("slow", topic="capped", tags="*")
    assert "topic 'capped' has reached its size limit" in await until_refused(client, "capped")
    await client.send("other", BODY)
    await client.admin.update_topic("capped", retention_size="none")

    async def takes_sends():
        return not (await usage_of(client, "capped")).refuses_sends

    await until(takes_sends)
    await client.send("capped", BODY)
    assert kept <= {message.id for message in await read_all(client, "capped")}


async def test_a_groups_retries_go_by_their_topics_retention(broker, client):
    await client.admin.create_topic("jobs", 1, retention=SHORT_S)
    await client.admin.update_group("workers", topic="jobs", tags="*", retry_delays=[0.001])
    await client.send("jobs", BODY)
    async with client.subscribe("jobs", group="workers") as messages:
        (await take(messages, 1))[0].retry()
        (retried,) = await take(messages, 1)
        usage = service_of(broker).leader.retention.usage
        await until(lambda: "jobs" in usage.sizes and usage.sizes["jobs"].retry_bytes > len(BODY))
        retried.ack()
    await until(lambda: not usage.size_bytes("jobs"))


async def test_a_topic_keeps_its_retention_through_other_changes_and_refuses_a_bad_one(client):
    admin = client.admin
    await admin.create_topic("t", retention="30D", retention_size="10GiB")
    await admin.create_topic("t")
    usage = (await admin.update_topic("t", 8)).shares[0].usage
    assert (usage.retention_ms, usage.retention_bytes) == (30 * 86_400_000, 10 * 2**30)
    with pytest.raises(mqcluster.Conflict, match="already exists with retention 30d"):
        await admin.create_topic("t", retention="forever")
    for bad in ({"retention": 0}, {"retention": "ever"}, {"retention": -1}, {"retention_size": 0}):
        with pytest.raises(mqcluster.InvalidRequest):
            await admin.update_topic("t", **bad)
    with pytest.raises(mqcluster.InvalidRequest, match="minutes or months"):
        await admin.update_topic("t", retention="6M")
    with pytest.raises(mqcluster.InvalidRequest, match="10 bytes would keep almost nothing"):
        await admin.update_topic("t", retention_size="10")
    await admin.delete_topic("t")
    await client.send("t", b"new")
    await client.send("t", BODY, delay=HOUR_S)

    async def with_the_timer():
        usage = await usage_of(client, "t")
        return usage.waiting_bytes > len(BODY) and usage

    usage = await until(with_the_timer)
    assert (usage.retention_ms, usage.retention_bytes) == (72 * HOUR_S * 1000, None)
    assert 0 < usage.size_bytes - usage.waiting_bytes - BATCH_OVERHEAD_BYTES < 20


@pytest.mark.parametrize(
    ("sizes", "room", "excess"),
    [
        ({"a": 5, "b": 5}, 10, {}),
        ({"small": 1, "large": 20}, 10, {"large": 11}),
        ({"small": 2, "large": 20, "larger": 30}, 22, {"large": 10, "larger": 20}),
    ],
)
def test_the_largest_topics_are_cut_to_one_size(sizes, room, excess):
    assert over_fair_share(sizes, room) == excess
