"""What a look-up tells of a message, at each step of its life."""

from datetime import UTC, datetime, timedelta

import pytest
import trio
from support import ask_with_blob, lone_broker, read_all, take, until

import mqcluster
from mqcluster.cluster.state.commands import TrimQueues
from mqcluster.protocol.batch import pack_payload, to_columns
from mqcluster.protocol.requests.rocketmq import SendBack, SetOffsets
from mqcluster.protocol.rocketmq_groups import ROCKETMQ_PROPERTY
from mqcluster.protocol.util.tasks import background
from mqcluster.testing.hooks import lead_clock
from tests.cluster.auth.secured import session
from tests.cluster.lookup.asking import fail_next, ids, progress, states, undecided, until_progress
from tests.cluster.retention.cutting import service_of


async def test_a_message_is_found_as_a_consumer_gets_it_by_each_key_and_by_its_shard_key(client):
    await client.send("orders", b"other", keys=["o-4"])
    await client.send("stock", b"elsewhere", keys=["o-42"])
    options = {"tag": "paid", "keys": ["o-42", "ünï", "", "o-42"], "shard_key": "c-7", "properties": {"a": "o-1"}}
    receipt = await client.send("orders", b"body", **options)
    (read,) = (message for message in await read_all(client, "orders") if message.id == receipt.id)
    for key in ("o-42", "ünï", "", "c-7"):
        (story,) = await client.admin.find_messages("orders", key)
        assert story[1:] == ("stored", read.stored_at, None, ())
        for field in ("id", "topic", "broker_group", "queue", "offset", "body", "stored_at", "due_at", *options):
            assert getattr(story.message, field) == getattr(read, field)
    for near in ("o-", "O-42", "o-421", "paid", "o-1", "body"):
        assert await ids(client, near) == []


async def test_every_message_of_a_batch_is_shown_by_its_id_and_nothing_between_them_is(client):
    receipts = await client.send_batch("orders", [b"a", b"b", b"c"])
    for receipt, body in zip(receipts, (b"a", b"b", b"c"), strict=True):
        story = await client.admin.show_message(receipt.id)
        assert (story.message.body, story.message.offset, story.state) == (body, receipt.offset, "stored")
    first = int(receipts[0].id[8:], 16)
    for position in (0, first - 1, first + 3, 2**63 - 1):
        with pytest.raises(mqcluster.NotFound, match="there is no message"):
            await client.admin.show_message(f"{receipts[0].id[:8]}{position:016x}")


async def test_keys_with_one_hash_are_told_apart(client):
    await client.send_batch("orders", [mqcluster.Outgoing(key, keys=[key]) for key in ("plumless", "buckeroo")])
    await client.send("orders", b"again", keys=["buckeroo"], tag="plumless")
    assert await states(client, "plumless") == [(b"plumless", "stored")]


@pytest.mark.parametrize("options", [{}, {"delay": 3600}])
async def test_a_repeat_that_was_not_stored_is_not_listed(client, options):
    first = await client.send("orders", b"first", keys=["k"], dedup_key="d", **options)
    await client.send("orders", b"repeat", keys=["k"], dedup_key="d", **options)
    assert await ids(client, "k") == [first.id]


async def test_bad_arguments_are_refused_with_the_reason(client):
    await client.send("orders", b"")
    for error, match, call in (
        (mqcluster.NotFound, "no topic", lambda: ids(client, "k", "none")),
        (mqcluster.InvalidRequest, "topic name", lambda: ids(client, "k", "a b")),
        (mqcluster.InvalidRequest, "must be str", lambda: ids(client, b"k")),
        (mqcluster.LimitExceeded, "32 KiB", lambda: ids(client, "k" * 40_000)),
        (mqcluster.InvalidRequest, "limit", lambda: ids(client, "k", limit=0)),
        (mqcluster.InvalidRequest, "datetime", lambda: ids(client, "k", since=5)),
        (mqcluster.InvalidRequest, "not a message id", lambda: client.admin.show_message("42")),
        (mqcluster.NotFound, "another broker group", lambda: client.admin.show_message("0" * 24)),
    ):
        with pytest.raises(error, match=match):
            await call()


async def test_delayed_messages_are_scheduled_then_cancelled_or_stored(forget, client):
    await client.admin.create_topic("orders", 1)
    async with client.producer() as producer:  # one batch with three due times
        delays = {b"late": 3600, b"soon": 0.05, b"never": 1800}
        handles = [await producer.put("orders", body, keys=["k"], delay=delay) for body, delay in delays.items()]
    late, soon, never = [await handle for handle in handles]
    level = await client.send("orders", b"level", keys=["k"], delay_level=18)
    await client.cancel(never.id)
    await until(lambda: read_all(client, "orders"))
    with pytest.raises(mqcluster.Conflict):
        await client.cancel(soon.id)
    expected = [(b"late", "scheduled"), (b"soon", "stored"), (b"never", "cancelled"), (b"level", "scheduled")]
    assert await states(client, "k") == expected
    await client.cancel(late.id)
    await client.cancel(level.id)
    await forget()
    assert [state for _, state in await states(client, "k")] == ["cancelled", "stored", "cancelled", "cancelled"]
    found = [story.message for story in await client.admin.find_messages("orders", "k")]
    assert [(m.id, m.due_at, m.offset) for m in found] == [
        (r.id, r.due_at, 0 if r is soon else -1) for r in (late, soon, never, level)
    ]


async def test_transactions_are_undecided_then_stored_or_rolled_back(forget, client):
    await client.admin.create_topic("orders", 1)
    begun = {}

    async def begin(body):
        begun[body] = await undecided(client, body, keys=["k"])

    async with trio.open_nursery() as nursery:  # so that they share a batch
        for body in (b"a", b"b"):
            nursery.start_soon(begin, body)
    begun[b"c"] = await undecided(client, b"c", keys=["k"], delay=3600)
    begun[b"d"] = await undecided(client, b"d", keys=["k"], delay=0.01)
    begun[b"e"] = await undecided(client, b"e", keys=["k"])
    assert sorted(await states(client, "k")) == [(body, "undecided") for body in sorted(begun)]
    await client.admin.rollback_transaction(begun[b"a"])
    for body in (b"b", b"c", b"d", b"e"):
        await client.admin.commit_transaction(begun[body])
    with pytest.raises(mqcluster.Conflict):
        await client.admin.rollback_transaction(begun[b"e"])
    async with client.subscribe("orders") as messages:
        await take(messages, 3)
    expected = {b"a": "rolled back", b"b": "stored", b"c": "scheduled", b"d": "stored", b"e": "stored"}
    assert sorted(await states(client, "k")) == list(expected.items())
    await client.cancel(begun[b"c"])
    await forget()
    assert sorted(await states(client, "k")) == list((expected | {b"c": "cancelled"}).items())
    assert (await client.admin.show_message(begun[b"d"])).producer_group == "checkout"


async def test_a_refused_cancel_or_rollback_is_not_believed_once_the_message_is_dropped(forget, broker, client):
    timer, half = await client.send("orders", b"", keys=["k"], delay=0.01), await undecided(client, b"", keys=["k"])
    await client.admin.commit_transaction(half)
    async with client.subscribe("orders") as messages:
        await take(messages, 2)
    for refused in (lambda: client.cancel(timer.id), lambda: client.admin.rollback_transaction(half)):
        with pytest.raises(mqcluster.Conflict):
            await refused()
    await forget()
    node = service_of(broker).node
    await node.execute(TrimQueues(node.log.applied.end))  # retention's first step, which leaves the log whole
    assert await states(client, "k") == []


async def test_a_transaction_that_nobody_decides_is_parked(tmp_path):
    options = {"transaction_timeout": 0.01, "transaction_check_max": 1}
    async with lone_broker(tmp_path / "broker", **options) as broker, background() as nursery:
        nursery.start_soon(broker.client.answer_checks, "checkout", lambda message: mqcluster.Decision.UNKNOWN)
        message_id = await undecided(broker.client, b"")

        async def parked():
            return (await broker.client.admin.show_message(message_id)).state == "parked"

        await until(parked)


async def test_each_group_and_broadcast_member_has_its_own_progress(client):
    await client.admin.create_topic("orders", 1)
    await client.admin.update_group("idle", topic="orders", tags="*")
    await client.admin.update_group("refunds", topic="orders", where="amount > 100")
    async with client.subscribe("orders", group="cache", broadcast="asleep"):
        pass
    await client.send("orders", b"", keys=["k"], properties={"amount": "5"})
    async with client.subscribe("orders", group="cache", broadcast="awake") as messages:
        (await take(messages, 1))[0].ack()
    async with client.subscribe("orders", group="billing") as messages:
        await take(messages, 1)
        (story,) = await client.admin.find_messages("orders", "k")
    assert [(p.group, p.broadcast, p.state, p.member) for p in story.groups] == [
        ("billing", None, "in flight", messages.member_id),
        ("cache", "asleep", "unread", None),
        ("cache", "awake", "acknowledged", None),
        ("idle", None, "unread", None),
        ("refunds", None, "filtered out", None),
    ]
    assert (await progress(client, "k")).state == "unread"


async def test_a_message_is_followed_through_retry_death_redrive_and_purge(client):
    await client.admin.create_topic("orders", 1)
    await client.admin.update_group("billing", max_retries=1, retry_delays=[0.01])
    await client.admin.update_group("patient", retry_delays=[3600])
    await client.send("orders", b"", keys=["k"])
    await fail_next(client, "not yet", "patient")
    waiting = await progress(client, "k", "patient")
    assert waiting[2:5] == ("retrying", 1, "not yet")
    assert waiting.retry_at - waiting.failed_at == timedelta(hours=1)
    await fail_next(client, "first")
    assert (await progress(client, "k"))[2:5] == ("retrying", 1, "first")
    async with client.subscribe("orders", group="billing") as messages:
        (message,) = await take(messages, 1)
        assert (await progress(client, "k"))[2:5] == ("in flight", 1, "first")
        message.retry("second")
    assert (await progress(client, "k"))[2:5] == ("dead", 2, "second")
    await client.admin.redrive("billing")
    assert (await progress(client, "k"))[2:5] == ("retrying", 2, "second")
    async with client.subscribe("orders", group="billing") as messages:
        (await take(messages, 1))[0].ack()
    await client.admin.purge("billing")
    assert (await progress(client, "k"))[2:5] == ("acknowledged", 2, "second")
    await client.admin.reset_group("billing", "orders", "earliest")
    assert (await progress(client, "k")).state == "unread"
    await fail_next(client, "third")
    await fail_next(client, "fourth")
    await client.admin.purge("billing")
    assert (await progress(client, "k"))[2:5] == ("purged", 2, "fourth")
    assert await progress(client, "k", "patient") == waiting


async def test_a_pulling_groups_retries_are_followed_through_its_own_topics(broker, client):
    await client.admin.create_topic("orders", 1)
    properties = {ROCKETMQ_PROPERTY: "7F00AB\x02more"}
    receipt = await client.send("orders", b"", keys=["k"], properties=properties)
    assert await ids(client, "7F00AB") == [receipt.id]
    service = service_of(broker)
    columns_bytes, payload = pack_payload([b""], to_columns([(None, ("k",), None, properties)]))

    async def ask(request, blob=b""):
        async with session(broker, broker._broker.credentials) as connection:
            await ask_with_blob(connection, request, blob)

    async def send_back(attempt, level):
        origin = (int(receipt.id[8:], 16), 0, 0, attempt)
        await ask(SendBack("billing", "orders", origin, columns_bytes, level, 16, str(attempt)), payload)

    await ask(SetOffsets("billing", "orders", ((0, 0),), False))
    await send_back(1, 18)
    await send_back(1, 18)  # a repeat, which is in the log and does nothing
    waiting = await progress(client, "k")
    assert (waiting.state, waiting.failures, waiting.retry_at > datetime.now(UTC)) == ("retrying", 1, True)
    assert [story.state for story in await client.admin.find_messages("%RETRY%billing", "k")] == ["scheduled"]
    lead_clock(service, 7200)
    await until(lambda: read_all(client, "%RETRY%billing"))
    assert await progress(client, "k") == waiting._replace(retry_at=None)
    await ask(SetOffsets("billing", "%RETRY%billing", ((0, 1),), True))
    assert (await progress(client, "k")).state == "acknowledged"
    await send_back(2, 0)
    await send_back(2, 0)
    assert (await progress(client, "k"))[2:4] == ("dead", 2)
    for topic in ("orders", "%RETRY%billing", "%DLQ%billing"):
        (story,) = await client.admin.find_messages(topic, "7F00AB")
        assert (story.message.id, story.message.topic, story.state) == (receipt.id, topic, "stored")
    assert (await client.admin.show_message(receipt.id)).message.topic == "orders"
    await client.admin.redrive("billing")
    assert (await progress(client, "k")).state == "retrying"


async def test_an_ordered_consumer_retries_in_place_with_its_last_error(client):
    await client.admin.update_group("billing", retry_delays=[0, 0, 3600])
    await client.send("orders", b"", shard_key="k")

    async def handle(message):
        raise ValueError(f"attempt {message.attempt}")

    async def failed_thrice():
        (story,) = await client.admin.find_messages("orders", "k")
        return story.groups and story.groups[0].failures == 3

    async with background() as nursery:
        nursery.start_soon(lambda: client.consume("orders", handle, group="billing", ordered=True))
        await until(failed_thrice)
        found = await until_progress(client, "k", "retrying")
    assert (found.error, found.retry_at - found.failed_at) == ("ValueError: attempt 3", timedelta(hours=1))


async def test_a_topic_that_is_created_again_has_none_of_the_old_messages(forget, client):
    await client.admin.update_group("billing", max_retries=0)
    old = [(await client.send("orders", b"", keys=["k"], **o)).id for o in ({}, {"delay": 3600}, {"delay": 3600})]
    old += [await undecided(client, b"", keys=["k"]) for _ in range(2)]
    await client.cancel(old[2])
    await client.admin.rollback_transaction(old[3])
    await fail_next(client, "dead")
    assert await ids(client, "k") == old
    await client.admin.delete_topic("orders")
    new = await client.send("orders", b"new", keys=["k"], delay=3600)
    await client.cancel(new.id)
    for _ in range(2):
        assert await states(client, "k") == [(b"new", "cancelled")]
        for message_id in old:
            with pytest.raises(mqcluster.NotFound):
                await client.admin.show_message(message_id)
        await forget()


async def test_a_key_with_many_messages_comes_in_pages_in_order(client, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.handlers.lookups.PAGE_MESSAGES", 7)
    monkeypatch.setattr("mqcluster.cluster.handlers.lookups._PAGE_RECORDS", 3)
    receipts = await client.send_batch("orders", [b""] * 20, keys=["k"])
    for _ in range(7):
        await client.send("stock", b"", keys=["k"])
    async with client.producer() as producer:
        handles = [await producer.put("orders", b"", shard_key="k", delay=3600 - i) for i in range(20)]
    await trio.sleep(0.01)
    middle = datetime.now(UTC)
    await trio.sleep(0.01)
    receipts += [await handle for handle in handles] + [await client.send("orders", b"", keys=["k"]) for _ in range(7)]
    sent = [receipt.id for receipt in receipts]
    assert await ids(client, "k") == sent
    assert await ids(client, "k", limit=9) == sent[:9]
    assert await ids(client, "k", since=middle) == sent[40:]
    assert max([len(page) async for page in client.admin.message_pages("orders", "k")]) == 7


async def test_a_message_is_never_missed_or_called_done_while_it_moves_on(client):
    await client.admin.create_topic("orders", 1)
    await client.admin.update_group("billing", topic="orders", tags="*", max_retries=40, retry_delays=[0])
    receipt = await client.send("orders", b"", keys=["k"], delay=0.02)

    async def handle(message):
        raise ValueError

    async with background() as nursery:
        nursery.start_soon(lambda: client.consume("orders", handle, group="billing"))
        state = None
        while state != "dead":
            (story,) = await client.admin.find_messages("orders", "k")
            state = story.groups[0].state if story.groups else story.state
            assert story.message.id == receipt.id
            assert state in ("scheduled", "unread", "in flight", "retrying", "dead")


async def test_a_filter_on_the_rocketmq_id_is_judged_as_delivery_judges_it(client):
    receipts = await client.send_batch("t", ["wanted", "other"])
    unique_key = f"{receipts[0].id[:8]}FFFFFFFF{receipts[0].id[8:]}".upper()
    await client.admin.update_group("g", topic="t", where=f"UNIQ_KEY = '{unique_key}'")
    stories = [await client.admin.show_message(receipt.id) for receipt in receipts]
    assert [story.groups[0].state for story in stories] == ["unread", "filtered out"]
