"""The pipelined producer, and what it says when the network or the disk fails."""

import pytest
import trio
from support import fast_forward, read_all, read_bodies, until

import mqcluster
from mqcluster.protocol.requests.produce import Send
from mqcluster.storage.disk import Disk

LARGE = 200_000  # two of these fill a request


def numbered(number, size_bytes=0):
    return (b"%d" % number).ljust(size_bytes)


async def test_leaving_the_block_stores_everything_where_the_handles_say(client):
    handles = {}
    called = []
    async with client.producer() as producer:
        for number in range(3000):
            options = {"shard_key": f"k{number % 7}", "tag": "keyed"} if number % 5 < 2 else {}
            body = numbered(number, 500)
            handles[body] = await producer.put(f"t{number % 3}", body, on_done=called.append, **options)
    assert (producer.stored, producer.unknown) == (3000, 0)
    assert sorted(map(id, called)) == sorted(map(id, handles.values()))
    for topic in ("t0", "t1", "t2"):
        messages = await read_all(client, topic)
        assert len(messages) == 1000
        for message in messages:
            assert handles[message.body].result()[:5] == (message.id, topic, "default", message.queue, message.offset)
            assert message.tag == ("keyed" if int(message.body) % 5 < 2 else None)
        for key in range(7):
            numbers = [int(message.body) for message in messages if message.shard_key == f"k{key}"]
            assert numbers == sorted(numbers) != []


async def test_one_shard_key_stays_in_order_among_dedup_keys_and_plain_messages(client):
    await client.admin.create_topic("t", 1)
    kinds = [{"shard_key": "k"}, {}, {"shard_key": "k", "dedup_key": None}, {"queue": 0}, {}]
    async with client.producer() as producer:
        for number in range(200):
            options = {"shard_key": "k", "dedup_key": str(number)} if number % 7 == 3 else kinds[number % 5]
            await producer.put("t", numbered(number), **options)
    assert await read_bodies(client, "t") == [numbered(number) for number in range(200)]


async def test_a_handle_is_awaited_and_flush_waits_for_all(client):
    async with client.producer() as producer:
        first = await producer.put("t", b"a", queue=0)
        assert not first.done
        with pytest.raises(mqcluster.InvalidRequest, match="not done yet"):
            first.result()
        assert (await first).offset == 0
        second = await producer.put("t", b"b", queue=0)
        await producer.flush()
        assert (second.done, second.error, second.result().offset, producer.stored) == (True, None, 1, 2)


async def test_a_body_that_is_changed_after_put_is_stored_as_it_was(client):
    body = bytearray(b"old")
    keys = ["old"]
    properties = {"a": "old"}
    async with client.producer() as producer:
        await producer.put("t", body, keys=keys, properties=properties)
        body[:] = b"new"
        keys[0] = "new"
        properties["a"] = "new"
    (message,) = await read_all(client, "t")
    assert (message.body, message.keys, message.properties) == (b"old", ["old"], {"a": "old"})


async def test_an_exception_in_the_block_comes_out_bare_after_a_flush(client):
    with pytest.raises(KeyError):
        async with client.producer() as producer:
            await producer.put("t", b"a")
            raise KeyError
    with pytest.raises(mqcluster.LimitExceeded):
        async with client.producer() as producer:
            await producer.put("t", b"b")
            await producer.put("t", bytes(4 * 1024 * 1024 + 1))
    assert await read_bodies(client, "t") == [b"a", b"b"]


async def test_an_exception_in_a_callback_is_raised_in_the_program_and_loses_nothing(client):
    called = []
    with pytest.raises(ZeroDivisionError):
        async with client.producer() as producer:
            await producer.put("t", b"a", queue=0, on_done=lambda handle: 1 / 0)
            await producer.put("t", b"b", queue=0, on_done=called.append)
    assert len(called) == 1
    assert await read_bodies(client, "t") == [b"a", b"b"]


async def test_a_cancelled_block_finishes_every_handle(client):
    with trio.CancelScope() as scope:
        async with client.producer() as producer:
            handle = await producer.put("t", b"a")
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert handle.done and producer.stored + producer.unknown == 1
    await until(lambda: read_bodies(client, "t"))


async def test_exiting_the_program_in_the_block_does_not_hide_a_loss(relayed, clock, nursery):
    client, relay = relayed
    with pytest.raises(mqcluster.UnknownOutcome):
        async with client.producer(timeout=1) as producer:
            await client.admin.create_topic("t")
            await producer.put("t", b"a")
            relay.lose_requests = True
            nursery.start_soon(fast_forward, clock, 1)
            raise SystemExit(0)


async def test_a_closed_producer_says_so(client):
    async with client.producer() as producer:
        await producer.put("t", b"a")
    with pytest.raises(mqcluster.Refused, match="producer is closed") as refusal:
        await producer.put("t", b"b")
    assert "earlier one failed" not in str(refusal.value)


@pytest.mark.parametrize("lost", ["lose_requests", "lose_replies"])
async def test_what_is_sent_again_over_a_new_connection_is_stored_once_and_in_order(relayed, lost):
    client, relay = relayed
    async with client.producer() as producer:
        await (await producer.put("t", numbered(0), shard_key="k"))
        setattr(relay, lost, True)
        for number in range(1, 12):
            await producer.put("t", numbered(number, LARGE), shard_key="k")
        await until(lambda: relay.lost_bytes)
        relay.mend()
    assert [int(body) for body in await read_bodies(client, "t")] == list(range(12))


async def test_put_waits_once_the_buffer_is_full(relayed):
    client, relay = relayed
    count = 0
    async with client.producer() as producer:
        await (await producer.put("t", b""))
        relay.lose_replies = True
        with trio.move_on_after(0.5):
            while count < 200:
                await producer.put("t", bytes(LARGE))
                count += 1
        relay.mend()
    assert count * LARGE < 10 * 1024 * 1024
    assert (await client.admin.topic("t")).messages == producer.stored == count + 1


@pytest.mark.parametrize("lost", ["lose_requests", "lose_replies"])
async def test_at_the_deadline_the_counts_and_the_handles_are_truthful(relayed, lost):
    client, relay = relayed
    handles = []
    await client.admin.create_topic("t")
    with pytest.raises(mqcluster.UnknownOutcome, match=r"the first 1 messages are stored, the next \d+ may be"):
        async with client.producer(timeout=1) as producer:
            await (await producer.put("t", numbered(0), queue=0))
            setattr(relay, lost, True)
            for number in range(1, 200):
                handles.append(await producer.put("t", numbered(number, LARGE), queue=0))
    relay.mend()
    stored = [int(body) for body in await read_bodies(client, "t")]
    assert stored == list(range(len(stored)))
    assert producer.stored <= len(stored) <= producer.stored + producer.unknown
    assert all(isinstance(handle.error, mqcluster.UnknownOutcome) for handle in handles[: producer.unknown])
    assert all(isinstance(handle.error, mqcluster.Refused) for handle in handles[producer.unknown :])


async def test_a_refusal_takes_its_successors_even_if_they_could_be_stored(client, monkeypatch):
    async def set_disk_full(full):
        monkeypatch.setattr(Disk, "free_bytes", lambda disk: 0 if full else 2**40)

        async def noticed():
            return (await client.admin.status())[0].members[0].disk_full == full

        await until(noticed)

    with pytest.raises(mqcluster.DiskFull, match="the first 1 messages are stored and the rest are not"):
        async with client.producer() as producer:
            await (await producer.put("t", b"stored"))
            await set_disk_full(True)
            refused = await producer.put("t", b"refused")
            await until(lambda: refused.done)
            assert await read_bodies(client, "t") == [b"stored"]
            await set_disk_full(False)
            await producer.put("t", b"successor")
    assert isinstance(refused.error, mqcluster.DiskFull)
    assert (producer.stored, producer.unknown) == (1, 0)
    await client.send("t", b"on its own")
    assert await read_bodies(client, "t") == [b"stored", b"on its own"]


async def test_a_refusal_takes_the_successors_that_are_already_on_their_way(broker, client):
    handlers = broker._broker.leader_term().handlers
    send = handlers[Send]
    held = []
    with pytest.raises(mqcluster.DiskFull, match="the first 1 messages are stored and the rest are not"):
        async with client.producer() as producer:
            await (await producer.put("t", numbered(0), queue=0))
            handlers[Send] = send._replace(run=lambda *request: held.append(request))
            for number in range(1, 7):
                await producer.put("t", numbered(number, LARGE), queue=0)
            await until(lambda: len(held) >= 2)
            handlers[Send] = send
            (_, exchange), *successors = held
            exchange.fail(mqcluster.DiskFull("for a moment"))
            for request in successors:
                send.run(*request)
    assert (producer.stored, producer.unknown) == (1, 0)
    assert await read_bodies(client, "t") == [numbered(0)]


async def test_a_message_that_its_dedup_key_keeps_out_is_not_counted_as_stored(client):
    await client.send_batch("t", [b"a", b"b"], dedup_key="k")
    with pytest.raises(mqcluster.Conflict, match="its own key"):
        async with client.producer() as producer:
            handle = await producer.put("t", b"c", dedup_key="k")
    assert isinstance(handle.error, mqcluster.Conflict)
    assert producer.stored == 0


async def test_put_many_stores_what_a_put_for_each_would(client):
    await client.admin.create_topic("t", 1)
    bodies = [numbered(number, LARGE if number % 500 == 7 else 0) for number in range(5000)]
    async with client.producer() as producer:
        assert await producer.put_many("t", []) is None
        await producer.put("t", b"tagged", tag="x")
        last = await producer.put_many("t", bodies)
        await producer.put_many("t", ["text", b"bytes"])
        with pytest.raises(mqcluster.LimitExceeded):
            await producer.put_many("t", [b"fine", bytes(4 * 1024 * 1024 + 1)])
    messages = await read_all(client, "t")
    assert [message.body for message in messages] == [b"tagged", *bodies, b"text", b"bytes", b"fine"]
    assert [message.tag for message in messages[:2]] == ["x", None]
    assert (last.result().id, producer.stored) == (messages[5000].id, 5004)


async def test_put_many_refuses_a_single_body(client):
    async with client.producer() as producer:
        with pytest.raises(mqcluster.InvalidRequest, match="list of bodies"):
            await producer.put_many("t", "text")
    assert producer.stored == 0


async def test_a_request_over_many_queues_grows_and_stays_within_the_brokers_limits(client):
    await client.admin.create_topic("wide", 1024)
    async with client.producer() as producer:
        for queue in range(1024):
            await producer.put("wide", b"", queue=queue)
        for _ in range(110_000):
            await producer.put("wide", b"", queue=0)
        await producer.flush()
        for queue in range(1024):
            await producer.put("wide", b"", queue=queue)
        for number in range(5000):
            await producer.put("wide", b"", dedup_key=str(number))
    assert (await client.admin.topic("wide")).messages == producer.stored == 117_048


async def test_an_entry_holds_few_dedup_keys_since_all_else_waits_while_it_is_applied(broker, client, monkeypatch):
    node = broker._broker.service.node
    keys_in_each = []

    def counted(entry, apply=node._apply):
        results = yield from apply(entry)
        keys_in_each.append(sum(batch.messages for result in results if type(result) is tuple for batch in result))
        return results

    await client.send("orders", b"")
    monkeypatch.setattr(node, "_apply", counted)
    async with client.producer() as producer:
        for number in range(3000):
            await producer.put("orders", b"", dedup_key=f"{number:036}")
    assert sum(keys_in_each) == 3000 and max(keys_in_each) <= 2048
