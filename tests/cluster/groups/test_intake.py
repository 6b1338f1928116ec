"""What a member asks for, and from which topic: in all three APIs."""

import asyncio
import threading
from functools import partial

import pytest
import trio
from support import PATIENCE_S, until

from mqcluster import aio, blocking
from mqcluster.client.consumer.fetcher import Fetcher
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.handlers.polls import PollHandlers
from mqcluster.protocol.requests.members import Acknowledge, Poll
from mqcluster.protocol.util.tasks import background
from tests.cluster.groups.members import SlowJobs, feed, fill, holdings, numbers, owed


async def test_the_earlier_topic_is_preferred(client):
    await client.send_batch("bulk", ["10", "11", "12"])
    await client.send_batch("urgent", ["0", "1"])
    jobs = SlowJobs()
    async with background() as nursery:
        jobs.start_member(nursery, client, ["urgent", "bulk"])
        for number in (0, 1, 10, 2, 3, 11, 12):
            assert list(await until(lambda: jobs.running)) == [number]
            if number == 10:
                await client.send_batch("urgent", ["2", "3"])
                await trio.sleep(0.02)
            jobs.end(number)


async def test_a_backlog_of_quick_jobs_does_not_starve_the_earlier_topic(client, monkeypatch):
    monkeypatch.setattr("mqcluster.client.consumer.intake._MOMENT_S", 0.3)  # so the handler is never without a job
    await client.admin.create_topic("urgent", 1)
    await client.send_batch("bulk", ["bulk"] * 3000)
    handled = []

    async def handle(message):
        handled.append(message.topic)
        await trio.sleep(0.004)

    async with background() as nursery:
        nursery.start_soon(partial(client.consume, ["urgent", "bulk"], handle, group="g"))
        await until(lambda: len(handled) > 50)
        for count in range(1, 4):
            await client.send("urgent", "")
            await until(lambda count=count: handled.count("urgent") == count)
        assert len(handled) < 1000


async def test_a_busy_member_withdraws_its_poll_of_another_topic(client, monkeypatch):
    await client.admin.create_topic("t", 1)
    await client.send("bulk", "0")
    jobs = SlowJobs()
    fetchers = set()
    poll = Fetcher.poll
    monkeypatch.setattr(Fetcher, "poll", lambda fetcher, *rest: fetchers.add(fetcher) or poll(fetcher, *rest))
    async with background() as nursery:
        jobs.start_member(nursery, client, ["t", "bulk"])
        await until(lambda: jobs.running)
        await until(lambda: not any(fetcher.is_polling for fetcher in fetchers))
        await client.send("t", "1")
        assert await owed(client) == [1]
        jobs.end(0)
        await until(lambda: list(jobs.running) == [1])


async def test_a_quick_reader_gets_batches_though_other_tasks_make_each_turn_of_its_loop_long(client, clock):
    """Trio orders each turn's tasks at random, so the first batch can take a while to come."""
    await fill(client, 1000)

    async def hog():
        while True:
            clock.jump(0.05)
            await trio.lowlevel.checkpoint()

    async with client.subscribe("t", group="g") as subscription, background() as nursery:
        nursery.start_soon(hog)
        async for message in subscription:
            message.ack()
            if message.batch.count > 4 or message.offset == 900:
                break
    assert message.offset < 900


async def test_a_wait_of_nothing_still_hears_a_distant_leader(client, monkeypatch):
    monkeypatch.setattr("mqcluster.client.consumer.membership._ANSWER_S", PATIENCE_S)
    read_offer = PollHandlers._read_offer

    async def read_slowly(*arguments):
        await trio.sleep(0.1)
        return await read_offer(*arguments)

    monkeypatch.setattr(PollHandlers, "_read_offer", read_slowly)
    await fill(client, 2)
    with trio.fail_after(PATIENCE_S / 2):
        async with client.subscribe("t", group="g") as subscription:
            assert numbers(await subscription.receive(wait=0)) == [0, 1]
            assert await subscription.receive(wait=0) == []


class ThreadedJobs:
    """Jobs that each run until the test ends them, in a member that has the blocking or the asyncio API."""

    def __init__(self, api, address):
        self.running = {}
        self._api = api
        self._address = address

    def end(self, number):
        self.running.pop(number).set()

    def _run(self, message):
        self.running[int(message.body)] = ended = threading.Event()
        assert ended.wait(PATIENCE_S)

    async def consume(self, topic, **options):
        options |= {"group": "g", "idle": 0.2}

        def with_threads():
            with blocking.connect(self._address) as client:
                client.consume(topic, self._run, **options)

        async def with_asyncio():
            async with aio.connect(self._address) as client:
                await client.consume(topic, partial(asyncio.to_thread, self._run), **options)

        await trio.to_thread.run_sync(with_threads if self._api is blocking else lambda: asyncio.run(with_asyncio()))


@pytest.mark.parametrize("api", [blocking, aio])
async def test_members_on_threads_take_one_job_for_each_free_handler(broker, client, api):
    await fill(client, 6)
    jobs = ThreadedJobs(api, broker.address)
    async with trio.open_nursery() as nursery:
        for members in (1, 2):
            nursery.start_soon(partial(jobs.consume, "t", concurrency=2))
            await until(lambda members=members: len(jobs.running) == 2 * members)

        async def holds_no_more():
            return list((await holdings(client)).values()) == [2, 2]

        await until(holds_no_more)
        for _ in range(6):
            jobs.end(min(await until(lambda: jobs.running.copy())))
    assert (await feed(client)).lag == 0


@pytest.mark.parametrize("api", [blocking, aio])
async def test_members_on_threads_prefer_the_earlier_topic(broker, client, api):
    await client.send_batch("bulk", ["10", "11"])
    await client.send("urgent", "0")
    jobs = ThreadedJobs(api, broker.address)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(jobs.consume, ["urgent", "bulk"])
        for number in (0, 10, 1, 11):
            assert list(await until(lambda: jobs.running.copy())) == [number]
            if number == 10:
                await client.send("urgent", "1")
            await trio.sleep(0.1)  # so that the jobs count as slow
            jobs.end(number)


@pytest.mark.parametrize("api", [blocking, aio])
async def test_members_on_threads_run_different_keys_at_once_and_each_in_order(broker, client, api):
    await client.admin.create_topic("t", 1)
    for number in range(4):
        await client.send("t", str(number), shard_key=str(number % 2))
    jobs = ThreadedJobs(api, broker.address)
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(partial(jobs.consume, "t", ordered=True))
        for pair in ([0, 1], [2, 3]):
            await until(lambda: len(jobs.running) == 2)
            assert sorted(jobs.running) == pair
            await trio.sleep(0.1)
            for number in pair:
                jobs.end(number)


def test_the_blocking_api_has_whole_batches_and_temporary_broadcast_members(tmp_path):
    with blocking.embed(tmp_path) as broker, blocking.connect(broker.address) as client:
        client.send("t", "before")
        with client.subscribe("t", group="g", broadcast=True) as live:
            client.send_batch("t", ["0", "1", "2"])
            batch = live.receive_batch()
            assert batch.bodies == [b"0", b"1", b"2"]
            batch.messages()[1].reject("odd")
            batch.ack()
            live.commit()
            (info,) = client.admin.group("g").feeds
            assert (info.lag, info.dead_letters) == (0, 1)
            assert not live.receive_batch(wait=0)
        assert client.admin.group("g").feeds == ()


def test_the_asyncio_api_has_whole_batches_and_temporary_broadcast_members(tmp_path):
    async def main():
        async with aio.embed(tmp_path) as broker, aio.connect(broker.address) as client:
            await client.send("t", "before")
            async with client.subscribe("t", group="g", broadcast=True) as live:
                await client.send_batch("t", ["0", "1", "2"])
                batch = await live.receive_batch()
                assert batch.bodies == [b"0", b"1", b"2"]
                batch.ack()
                await live.commit()
                assert (await client.admin.group("g")).lag == 0
            assert (await client.admin.group("g")).feeds == ()

    asyncio.run(main())


async def test_an_ordered_member_is_not_idle_because_of_a_poll_that_passed_its_acknowledgement(client, monkeypatch):
    commit, answered = AckHandlers._commit, BrokerGroup.answered
    held_back = []

    async def commit_late(handlers, request):
        await trio.sleep(0.05)
        return await commit(handlers, request)

    def together_with_the_acknowledgements(group, link, call_id, *reply):
        is_waiting = any(isinstance(call.request, Acknowledge) for call in group._calls.values())
        held_back.append((group, link, call_id, *reply))
        if not (is_waiting and call_id in group._calls and isinstance(group._calls[call_id].request, Poll)):
            while held_back:
                answered(*held_back.pop(0))

    await fill(client, 3)
    monkeypatch.setattr("mqcluster.client.consumer.intake.Pace.ahead", lambda *_: 0)
    monkeypatch.setattr(AckHandlers, "_commit", commit_late)
    monkeypatch.setattr(BrokerGroup, "answered", together_with_the_acknowledgements)
    handled = []
    await client.consume("t", handled.append, group="g", ordered=True, idle=0)
    assert numbers(handled) == [0, 1, 2]
