"""Every feature, on a topic that lies in two broker groups."""

import re
from collections import Counter
from datetime import datetime
from functools import partial

import pytest
import trio
from support import PATIENCE_S, read_all, read_bodies, take, until

import mqcluster
from mqcluster.client.routing.routes import survey
from mqcluster.protocol.util.tasks import background
from tests.cluster.nameserver.clusters import until_led


async def key_in(client, topic, group):
    for key in map(str, range(100)):
        if (await client.send(topic, b"probe", shard_key=key)).broker_group == group:
            return key
    raise AssertionError(f"no key goes to {group}")


async def test_pipelined_sends_spread_and_keep_each_key_in_order(wide):
    async with wide.producer() as producer:
        for number in range(20_000):
            await producer.put("t", str(number), shard_key=f"k{number % 50}" if number % 2 else None)
    assert producer.stored == 20_000
    messages = await read_all(wide, "t")
    assert sorted(int(message.body) for message in messages) == list(range(20_000))
    assert len({(message.broker_group, message.queue) for message in messages}) == 8
    for key in ("k1", "k3", "k5"):
        numbers = [int(message.body) for message in messages if message.shard_key == key]
        assert numbers == sorted(numbers)


async def test_put_many_sends_each_key_where_put_does(wide):
    keys = [f"k{number % 50}" for number in range(5000)]
    ids = list(map(str, range(5000)))
    async with wide.producer() as producer:
        await producer.put_many("t", ids, shard_keys=keys, dedup_keys=ids)
        repeats = [await producer.put("t", b"", shard_key=keys[n], dedup_key=ids[n]) for n in range(0, 5000, 7)]
    assert (producer.stored, producer.duplicates) == (5000 + len(repeats), len(repeats))
    messages = await read_all(wide, "t")
    assert len(messages) == 5000 and len({(message.broker_group, message.queue) for message in messages}) == 8
    for key in keys[:50]:
        assert [message.body.decode() for message in messages if message.shard_key == key] == ids[int(key[1:]) :: 50]


async def test_a_caller_picks_a_queue_over_the_cluster_or_in_one_group(wide):
    receipts = [await wide.send("t", b"x", **place) for place in ({"queue": 5}, {"queue": 1, "broker_group": "b"})]
    assert [(receipt.broker_group, receipt.queue) for receipt in receipts] == [("b", 1)] * 2
    with pytest.raises(mqcluster.InvalidRequest, match="not written in broker group 'z'"):
        await wide.send("t", b"x", broker_group="z")


async def test_unkeyed_sends_avoid_a_group_that_is_down_and_keyed_ones_wait_for_it(cluster, wide):
    key = await key_in(wide, "t", "b")
    await cluster.stop("b")
    await until_led(wide, "a")
    async with cluster.connect("a") as newcomer:
        for client in (wide, newcomer):
            assert {(await client.send("t", b"x")).broker_group for _ in range(10)} == {"a"}
            with pytest.raises(mqcluster.Unavailable, match="broker group 'b'"):
                await client.send("t", b"x", shard_key=key, timeout=0.3)
        await cluster.start("b")
        assert (await newcomer.send("t", b"x", shard_key=key)).broker_group == "b"


async def test_a_topic_of_a_group_that_is_down_and_forgotten_is_not_created_elsewhere(cluster, wide):
    await wide.admin.create_topic("t", broker_group="b")
    await cluster.stop("b", "ns1", "ns2", "a")
    await cluster.start("a", namesrv=())
    async with cluster.connect("a") as client:
        with pytest.raises(mqcluster.Unavailable, match="no broker of broker group 'b' is known"):
            await client.send("t", b"x", timeout=2)
        assert await client.admin.topics() == []


async def test_a_failure_in_one_group_is_accounted_for_over_both(cluster, wide):
    keys = {group: await key_in(wide, "t", group) for group in "ab"}
    with pytest.raises(mqcluster.Error, match="the first 3 messages are stored, the next 2 may be"):
        async with wide.producer(timeout=1) as producer:
            for group in "aba":
                await producer.put("t", b"x", shard_key=keys[group])
            await producer.flush()
            await cluster.stop("b")
            for group in "ba":
                await producer.put("t", b"x", shard_key=keys[group])


async def test_a_partial_creation_is_reported_and_finished_by_repeating_it(cluster, wide):
    await cluster.stop("b")
    async with cluster.connect(timeout=1) as hasty:
        with pytest.raises(mqcluster.UnknownOutcome, match=r"done in broker group a, but not in b.*safe to repeat"):
            await hasty.admin.create_topic("t", 3)
    await cluster.start("b")
    info = await wide.admin.create_topic("t", 3)
    assert [(share.broker_group, share.write_queues) for share in info.shares] == [("a", 3), ("b", 3)]


async def test_a_deleted_topic_is_gone_everywhere(wide):
    await wide.admin.create_topic("t", 2, broker_group="b")
    await wide.send("t", b"old")
    await wide.admin.delete_topic("t")
    assert (await wide.admin.create_topic("t", 1)).queues == 2
    await wide.send("t", b"new")
    assert await read_bodies(wide, "t") == [b"new"]


@pytest.mark.parametrize("count", [3, 8])
async def test_each_member_of_a_group_holds_one_slow_job_from_whichever_broker_group(wide, count):
    await wide.admin.create_topic("t")
    for queue in range(16):
        await wide.send("t", str(queue), queue=queue % 8)
    running = set()

    async def handle(message):
        running.add(message.body)
        await trio.sleep_forever()

    async def each_holds_one():
        return len(running) == count and (await wide.admin.group("g")).feeds[0].held == (1,) * count

    async with background() as nursery:
        for _ in range(count):
            nursery.start_soon(partial(wide.consume, "t", handle, group="g", drain_timeout=0))
        await until(each_holds_one)


async def test_a_group_retries_buries_and_redrives_in_both(wide):
    await wide.admin.update_group("g", max_retries=1, retry_delays="10ms")
    for queue in range(8):
        await wide.send("t", str(queue), queue=queue)
    seen = Counter()

    def fail(message):
        seen[message.body] += 1
        raise ValueError

    await wide.consume("t", fail, group="g", idle=1)
    assert list(seen.values()) == [2] * 8
    letters = await wide.admin.dead_letters("g")
    assert len(letters) == 8
    assert await wide.admin.purge("g", letters[-1].message.id) == 1
    assert await wide.admin.redrive("g") == 7
    assert (await wide.admin.group("g")).lag == 7


async def test_readers_go_on_while_a_group_is_down_and_catch_up_with_it(cluster, wide):
    for group in "ab":
        await wide.send("t", group, broker_group=group)
    await cluster.stop("b")
    await until_led(wide, "a")
    async with wide.subscribe("t", group="g") as shared, wide.subscribe("t") as alone:
        assert [(await take(reader, 1))[0].body for reader in (shared, alone)] == [b"a"] * 2
        await cluster.start("b")
        assert [(await take(reader, 1))[0].body for reader in (shared, alone)] == [b"b"] * 2


async def test_a_reader_does_not_depend_on_a_group_without_its_topic(cluster, wide):
    await wide.admin.create_topic("t", broker_group="a")
    await wide.send("t", b"x")
    await cluster.stop("b")
    with trio.fail_after(PATIENCE_S / 2):
        assert await read_bodies(wide, "t", timeout=2) == [b"x"]
        await wide.consume("t", lambda message: None, group="g", idle=0.1, timeout=2)


async def test_timers_are_released_and_cancelled_in_both(wide):
    receipts = [await wide.send("t", str(queue), queue=queue, delay=3600) for queue in (0, 4)]
    assert (await wide.admin.schedule_status())[0].waiting == 2
    for receipt in receipts:
        await wide.cancel(receipt.id)
        await wide.send("t", receipt.broker_group, broker_group=receipt.broker_group, delay=0.05)
    async with wide.subscribe("t") as messages:
        assert {message.body for message in await take(messages, 2)} == {b"a", b"b"}
    assert (await wide.admin.schedule_status())[0].waiting == 0


async def test_transactions_are_decided_and_checked_in_both(wide):
    for group in "ab":
        async with wide.transaction("t", f"{group} now", producer_group="p", broker_group=group):
            pass
        async with wide.transaction("t", f"{group} later", producer_group="p", broker_group=group) as txn:
            txn.defer()
    assert len(await wide.admin.transactions()) == 2
    async with background() as nursery, wide.subscribe("t") as messages:
        nursery.start_soon(wide.answer_checks, "p", lambda message: mqcluster.Decision.COMMIT)
        assert len({message.body for message in await take(messages, 4)}) == 4


async def test_requests_are_answered_through_both(wide):
    async with background() as nursery:
        nursery.start_soon(partial(wide.respond, "t", lambda message: message.broker_group, group="g"))
        assert {bytes(await wide.request("t", b"?")) for _ in range(8)} == {b"a", b"b"}


async def test_a_slow_group_is_waited_for_before_its_topic_is_taken_to_be_new(cluster, wide):
    await wide.admin.create_topic("t", broker_group="a")
    await cluster.start("c")
    await until_led(wide, "a", "b", "c")

    def answer_late(group):
        answered = group.answered

        async def answer(*reply):
            await trio.sleep(1)
            group.answered = answered
            answered(*reply)

        group.answered = lambda *reply: nursery.start_soon(answer, *reply)

    async with trio.open_nursery() as nursery:
        answer_late(wide._cluster.group("a"))
        answer_late(wide._cluster.group("b"))
        await wide.admin.create_topic("t", broker_group="c")
    for group in "ac":
        assert (await wide.send("t", b"x", broker_group=group)).broker_group == group


async def test_finishing_a_half_done_reset_as_its_error_advises_skips_nothing_that_was_sent_since(cluster, wide):
    await wide.send("t", b"skipped", broker_group="b")
    await wide.admin.update_group("g")
    await trio.sleep(0.01)  # times have whole milliseconds
    await cluster.stop("b")
    async with cluster.connect(timeout=1) as hasty:
        with pytest.raises(mqcluster.UnknownOutcome) as failure:
            await hasty.admin.reset_group("g", "t", "latest")
    await wide.send("t", b"sent since", broker_group="a")
    await cluster.start("b")
    await until_led(wide, "a", "b")
    advised = re.search(r"to the time (\S+)\. ", str(failure.value))[1]
    await wide.admin.reset_group("g", "t", datetime.fromisoformat(advised))
    assert await read_bodies(wide, "t", group="g") == [b"sent since"]


async def test_a_survey_whose_deadline_passes_as_the_first_group_answers_does_not_crash(wide, monkeypatch):
    await wide.admin.create_topic("t")
    for group in wide._cluster.groups.values():
        call = group.call
        monkeypatch.setattr(group, "call", lambda request, deadline, call=call: call(request, deadline=deadline + 60))
    result = await survey(wide._cluster, "t", trio.current_time(), certain=True)
    assert result.layout is not None
