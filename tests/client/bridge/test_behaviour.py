"""One suite for trio, asyncio and blocking."""

import threading
import time
from datetime import timedelta

import pytest

import mqcluster
from mqcluster import Decision
from mqcluster.protocol.groups import LEASE_S
from mqcluster.protocol.net.address import free_addresses
from tests.client.bridge.styles import in_each_style


async def bodies_in(client, topic, **options):
    async with client.subscribe(topic, idle=0, **options) as messages:
        return [message.body async for message in messages]


def numbered(count):
    return [b"%d" % number for number in range(count)]


@in_each_style
async def test_sends_batches_timers_and_their_errors(api, mqcluster_broker):
    async with api.module.connect() as client:
        receipt = await client.send("t", "é", tag="a", keys=["k"], shard_key="s", properties={"p": "v"})
        receipts = await client.send_batch("t", [b"1", mqcluster.Outgoing(b"2", tag="b")], shard_key="s")
        assert [r.offset for r in (receipt, *receipts)] == [0, 1, 2]
        kept, dropped = [await client.send("t", body, delay=timedelta(minutes=30)) for body in (b"kept", b"dropped")]
        await client.cancel(dropped.id)
        async with client.subscribe("t", tags="a") as messages:
            message = await anext(messages)
        assert (message.id, message.body, message.keys, message.properties) == (
            receipt.id,
            b"\xc3\xa9",
            ["k"],
            {"p": "v"},
        )
        mqcluster_broker.advance("30m")
        assert sorted(await bodies_in(client, "t")) == [b"1", b"2", b"kept", b"\xc3\xa9"]
        with pytest.raises(mqcluster.Conflict):
            await client.cancel(kept.id)
        with pytest.raises(mqcluster.InvalidRequest, match="bytes or str"):
            await client.send("t", 1)
    with pytest.raises(mqcluster.Refused, match="closed"):
        await client.send("t", b"")


@in_each_style
async def test_a_connection_that_fails_says_why(api):
    with pytest.raises(mqcluster.InvalidRequest):
        async with api.module.connect("nonsense"):
            pass
    with pytest.raises(mqcluster.Unavailable, match=r"cannot reach 127\.0\.0\.1:1 "):
        async with api.module.connect("127.0.0.1:1", timeout=0.1):
            pass


@in_each_style
async def test_each_put_gets_its_own_receipt_and_callback(api, mqcluster_broker):
    bodies = numbered(30_000)
    called = []
    handles = {}
    async with api.module.connect() as client:
        async with client.producer() as producer:
            for number, body in enumerate(bodies[:20_000]):
                topic = "ab"[number % 5000 > 4990]
                extra = {}
                if number % 3000 > 2900:
                    extra = {"shard_key": "s", "on_done": lambda pending: called.append(pending.result().id)}
                handles[body] = await producer.put(topic, body, **extra)
            last = await producer.put_many("a", bodies[20_000:])
            await producer.flush()
            assert (producer.stored, producer.unknown, len(called)) == (30_000, 0, 6 * 99)
            handles[bodies[-1]] = last
            receipt = await (await producer.put("b", "text")).wait()
        found = {}
        for topic in "ab":
            async with client.subscribe(topic, idle=0) as messages:
                found |= {message.body: message.id async for message in messages}
    assert found.keys() == {*bodies, b"text"} and found[b"text"] == receipt.id
    assert all(found[body] == handle.result().id for body, handle in handles.items())


@in_each_style
async def test_a_bad_put_fails_alone(api, mqcluster_broker):
    async with api.module.connect() as client:
        async with client.producer() as producer:
            await producer.put("t", b"first", queue=0)
            for topic, body, options in [
                ("t", 1, {}),
                ("no spaces", b"", {}),
                (None, b"", {}),
                ("t", b"", {"queue": 9}),
            ]:
                with pytest.raises(mqcluster.InvalidRequest):
                    await producer.put(topic, body, **options)
            await producer.put("t", b"second", queue=0)
        with pytest.raises(mqcluster.Refused, match="closed"):
            await producer.put("t", b"late")
        assert await bodies_in(client, "t") == [b"first", b"second"]


@in_each_style
async def test_a_producer_that_loses_its_broker_says_what_is_stored(api, mqcluster_broker):
    async with api.module.connect() as client:
        with pytest.raises(mqcluster.Error, match="the first 1 messages are stored"):
            async with client.producer(timeout=0.3) as producer:
                await (await producer.put("t", b"stored")).wait()
                mqcluster_broker.kill_leader()
                lost = await producer.put("t", b"lost")
        assert lost.done and isinstance(lost.error, mqcluster.Error)


@in_each_style
async def test_an_error_in_the_block_or_a_callback_comes_out_after_a_flush(api, mqcluster_broker):
    async with api.module.connect() as client:
        with pytest.raises(KeyError):
            async with client.producer() as producer:
                await producer.put("t", b"1")
                raise KeyError
        with pytest.raises(ZeroDivisionError):
            async with client.producer() as producer:
                await producer.put("t", b"2", on_done=lambda _: 1 / 0)
        assert sorted(await bodies_in(client, "t")) == [b"1", b"2"]


@in_each_style
async def test_leaving_commits_what_was_acknowledged_and_no_more(api, mqcluster_broker):
    async with api.module.connect() as client:
        await client.send_batch("t", numbered(3000))
        async with client.subscribe("t", group="g") as messages:
            assert messages.member_id and messages.topic_exists
            async for message in messages:
                message.ack()
                if message.offset == 999:
                    break
            assert (await anext(messages)).offset == 1000
            for message in (received := await messages.receive(1)):
                message.ack()
            await messages.commit()
            assert (await client.admin.group("g")).lag == 1999
        assert [message.offset for message in received] == [1001]
        async with client.subscribe("t", group="g", idle=0.1) as messages:
            rest = [(message.offset, message.attempt) async for message in messages]
        assert rest == [(offset, 1) for offset in [1000, *range(1002, 3000)]]


@pytest.mark.parametrize("ordered", [False, True])
@in_each_style
async def test_sixteen_retries_and_then_a_dead_letter(api, mqcluster_broker, ordered):
    attempts = []
    admin = mqcluster_broker.client.admin

    def fail(message):
        attempts.append(message.attempt)
        raise ValueError("no")

    mqcluster_broker.client.send("t", b"poison")
    admin.update_group("g", max_retries=16)
    began = mqcluster_broker.now()
    with mqcluster_broker.skipping_delays():
        async with api.serving(lambda client: client.consume("t", fail, group="g", ordered=ordered)):
            await api.until(lambda: admin.dead_letters("g"))
    assert attempts == list(range(1, 18))
    assert timedelta(hours=1, minutes=45) < mqcluster_broker.now() - began < timedelta(hours=1, minutes=47)
    async with api.module.connect() as client:
        assert [[letter.error for letter in page] async for page in client.admin.dead_letter_pages("g")] == [
            ["ValueError: no"]
        ]
        assert await client.admin.redrive("g") == 1


@pytest.mark.parametrize("ordered", [False, True])
@in_each_style
async def test_a_handler_chooses_a_delay_or_rejects(api, mqcluster_broker, ordered):
    seen = []
    client = mqcluster_broker.client

    def handle(message):
        seen.append((message.body, message.attempt))
        if message.body == b"bad":
            message.reject(ValueError("no such customer"))
        elif message.body == b"busy":
            message.retry("rate limited", delay=timedelta(hours=5) if message.attempt == 1 else 0)
            raise ValueError("this changes nothing")

    def retry_time():
        groups = client.admin.show_message(busy.id).groups
        return next((group.retry_at - group.failed_at for group in groups if group.retry_at), None)

    client.admin.update_group("g", max_retries=2, retry_delays="1h")
    *_, busy = client.send_batch("t", [b"bad", b"good", b"busy"], shard_key="k")
    async with api.serving(lambda client: client.consume("t", handle, group="g", ordered=ordered)):
        await api.until(retry_time)
        assert retry_time() == timedelta(hours=5)
        mqcluster_broker.advance("299m")
        await api.sleep(0.05)
        assert seen == [(b"bad", 1), (b"good", 1), (b"busy", 1)]
        mqcluster_broker.advance("2m")
        await api.until(lambda: len(client.admin.dead_letters("g")) == 2)
    assert seen[3:] == [(b"busy", 2), (b"busy", 3)]
    errors = [letter.error for letter in client.admin.dead_letters("g")]
    assert errors == ["ValueError: no such customer", "rate limited"]


@in_each_style
async def test_an_earlier_topic_goes_first(api, mqcluster_broker):
    seen = []
    for topic in ("bulk", "urgent"):
        mqcluster_broker.client.send_batch(topic, [topic] * 3)
    async with api.module.connect() as client:
        await client.consume(["urgent", "bulk"], lambda message: seen.append(message.topic), group="g", idle=0)
    assert seen == ["urgent"] * 3 + ["bulk"] * 3


@in_each_style
async def test_a_schedule_is_changed_fired_listed_and_removed(api, mqcluster_broker):
    async with api.module.connect() as client:
        for body in ("old", "new"):
            added = await client.admin.add_schedule("nightly", "t", body, cron="0 3 * * *", tz="Asia/Tokyo")
        assert await client.admin.schedules() == [added]
        mqcluster_broker.advance("1d")
        await client.admin.remove_schedule("nightly")
        mqcluster_broker.advance("1d")
        assert (await bodies_in(client, "t"), await client.admin.schedules()) == ([b"new"], [])


@in_each_style
async def test_a_named_member_is_removed_and_a_nameless_one_goes_by_itself(api, mqcluster_broker):
    mqcluster_broker.client.send("t", "x")
    async with api.module.connect() as client:
        for member in ("pod-1", True):
            assert await bodies_in(client, "t", group="g", broadcast=member, start="earliest") == [b"x"]
        await client.admin.remove_member("g", "pod-1")
        await api.until(lambda: not any(group.feeds for group in mqcluster_broker.client.admin.groups()))


@in_each_style
async def test_a_bad_retry_is_refused_and_leaves_its_message_open(api, mqcluster_broker):
    mqcluster_broker.client.send("t", b"x")
    async with api.module.connect() as client:
        async with client.subscribe("t") as messages:
            with pytest.raises(mqcluster.InvalidRequest, match="only a consumer group"):
                (await anext(messages)).reject()
        async with client.subscribe("t", group="g") as messages:
            message = await anext(messages)
            for delay, words in ((-1, "negative"), ("5s", "timedelta"), (timedelta(days=4000), "10 years")):
                with pytest.raises(mqcluster.Refused, match=words):
                    message.retry(delay=delay)
            with pytest.raises(mqcluster.InvalidRequest, match="delay="):
                message.retry(30)
            message.reject("unreadable")
            message.ack()
        assert [letter.error for letter in await client.admin.dead_letters("g")] == ["unreadable"]


@pytest.mark.parametrize("concurrency", [1, 8])
@in_each_style
async def test_ordered_handlers_keep_each_key_in_order_and_end_when_idle(api, mqcluster_broker, concurrency):
    handled = {}
    threads = set()

    def handle(message):
        threads.add(threading.current_thread().name)
        if message.body == b"7" and message.attempt == 1:
            raise ValueError
        handled.setdefault(message.shard_key, []).append(int(message.body))

    async with api.module.connect() as client:
        await client.admin.update_group("g", retry_delays=[0.05])
        async with client.producer() as producer:
            for number in range(3000):
                await producer.put("t", str(number), shard_key=str(number % 7))
        await client.consume("t", handle, group="g", ordered=True, concurrency=concurrency, idle=0.02)
        assert (await client.admin.group("g")).lag == 0
    assert handled == {str(key): list(range(key, 3000, 7)) for key in range(7)}
    assert "mqcluster bridge" not in threads


@in_each_style
async def test_a_slow_member_hands_over_what_it_has_not_begun(api, mqcluster_broker):
    """It was quick at first, so many messages have been handed off to it."""
    slow = []
    quick = []
    both = threading.Event()
    for queue in range(4):
        mqcluster_broker.client.send_batch("t", numbered(1000), queue=queue)

    def slowly(message):
        slow.append(message.id)
        return time.sleep(0.02) if len(slow) > 300 and not both.is_set() else None

    async with api.serving(lambda client: client.consume("t", slowly, group="g")):
        await api.until(lambda: len(slow) > 300)
        async with api.serving(lambda client: client.consume("t", lambda m: quick.append(m.id), group="g")):
            await api.until(lambda: len(quick) > 1000)
            assert len(slow) < 600
            both.set()
            await api.until(lambda: len(slow) + len(quick) >= 4000)
    assert len({*slow, *quick}) == len(slow) + len(quick) == 4000


@in_each_style
async def test_a_handler_that_blocks_its_thread_keeps_its_lease(api, mqcluster_broker):
    stolen = []
    other = mqcluster_broker.client
    other.admin.create_topic("t", 1)
    other.send("t", b"slow")

    def block(message):
        with other.subscribe("t", group="g", idle=LEASE_S + 1) as messages:
            stolen.extend(messages)

    async with api.module.connect() as client:
        await client.consume("t", block, group="g", idle=0.05)
    assert not stolen and other.admin.group("g").lag == 0


@in_each_style
async def test_transactions_and_the_back_check(api, mqcluster_broker):
    checked = []

    def check(message):
        checked.append(message.body)
        return Decision.ROLLBACK if message.body == b"failed" else Decision.COMMIT

    async with api.module.connect() as client:
        async with client.transaction("t", b"committed", producer_group="p") as txn:
            assert txn.id
        async with client.transaction("t", b"rolled back", producer_group="p") as txn:
            await txn.rollback()
        async with client.transaction("t", b"deferred", producer_group="p") as txn:
            txn.defer()
        with pytest.raises(KeyError):
            async with client.transaction("t", b"failed", producer_group="p"):
                raise KeyError
        assert await bodies_in(client, "t") == [b"committed"]
        async with api.serving(lambda checker: checker.answer_checks("p", check)):
            mqcluster_broker.advance(7)
            await api.until(lambda: not mqcluster_broker.client.admin.transactions())
        assert sorted(checked) == [b"deferred", b"failed"]
        assert sorted(await bodies_in(client, "t")) == [b"committed", b"deferred"]


@in_each_style
async def test_requests_are_answered_also_after_the_clock_has_moved(api, mqcluster_broker):
    def price(message):
        return {b"sku": "12"}[message.body]

    async with api.serving(lambda c: c.respond("prices", price, group="g")), api.module.connect() as client:
        assert await client.request("prices", b"sku") == b"12"
        mqcluster_broker.advance("2d")
        with pytest.raises(mqcluster.RequestFailed, match="KeyError"):
            await client.request("prices", b"other")
    assert mqcluster_broker.client.admin.group("g").lag == 0


@in_each_style
async def test_nothing_is_lost_or_doubled_when_the_leader_is_killed(api, mqcluster_group):
    handled = set()
    bodies = numbered(20_000)
    async with (
        api.serving(lambda client: client.consume("t", lambda message: handled.add(message.body), group="g")),
        api.module.connect() as client,
    ):
        async with client.producer() as producer:
            for body in bodies:
                await producer.put("t", body, shard_key="k")
                if body == b"10000":
                    killed = mqcluster_group.kill_leader()
        assert mqcluster_group.leader != killed
        assert await bodies_in(client, "t") == bodies
        await api.until(lambda: len(handled) == len(bodies))


@in_each_style
async def test_embedded_brokers_share_a_process_stop_cleanly_and_keep_their_data(api, tmp_path):
    first, second = addresses = free_addresses(2)
    for expected in ([b"x"], [b"x", b"x"]):
        async with (
            api.module.embed(tmp_path / "1", listen=first, peers=addresses) as one,
            api.module.embed(tmp_path / "2", listen=second, peers=addresses) as two,
        ):
            await two.wait_until_voting()
            await one.client.send("t", b"x")
            assert two.address == second and await bodies_in(two.client, "t") == expected
            with pytest.raises(mqcluster.Error, match="locked by another"):
                async with api.module.embed(tmp_path / "1", listen="127.0.0.1:0"):
                    pass
    await api.until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("mqcluster")])


@in_each_style
async def test_keys_that_can_be_read_only_once_are_kept(api, mqcluster_broker):
    async with api.module.connect() as client:
        await client.send("t", b"", keys=map(str, [0]))
        async with client.producer() as producer:
            for number in range(1, 4):
                await producer.put("t", b"", keys=map(str, [number]))
        async with client.subscribe("t", idle=0) as messages:
            assert sorted([message.keys async for message in messages]) == [["0"], ["1"], ["2"], ["3"]]
