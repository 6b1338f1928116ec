"""What only asyncio has: its cancellation, and its loop."""

import asyncio
import threading
from contextlib import suppress

import pytest
from support import PATIENCE_S

import mqcluster
from mqcluster import aio


def with_client(test):
    def run(mqcluster_broker):
        async def main():
            async with asyncio.timeout(PATIENCE_S), aio.connect() as client:
                await test(client, mqcluster_broker)

        asyncio.run(main())

    return run


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@with_client
async def test_a_cancelled_send_returns_at_once_and_may_be_stored(client, brokers):
    await client.send("t", b"first", queue=0)
    brokers.kill_leader()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.send("t", b"unknown", queue=0), 0.05)
    brokers.restart()
    await client.send("t", b"last", queue=0)
    async with client.subscribe("t", idle=0) as messages:
        assert [message.body async for message in messages] in ([b"first", b"last"], [b"first", b"unknown", b"last"])


@with_client
async def test_cancelled_waits_lose_no_message(client, brokers):
    async def send():
        for number in range(300):
            await client.send("t", str(number), queue=0)

    for group in (None, "g"):
        await client.admin.create_topic("t")
        async with client.subscribe("t", group=group, start="latest") as messages:
            sending = asyncio.create_task(send())
            got = []
            while len(got) < 300:
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.0002 * (len(got) % 5)):
                        got += await messages.receive(3)
                await asyncio.sleep(0.001)
            await sending
        assert [int(message.body) for message in got] == list(range(300))


@with_client
async def test_a_cancellation_at_any_moment_leaves_nothing_open(client, brokers):
    async def use():
        async with aio.connect() as own, own.producer() as producer, own.subscribe("t", group="g"):
            await producer.put("t", b"")
            async with client.transaction("t", b"", producer_group="p"):
                await asyncio.Future()

    threads = sum(thread.name == "mqcluster bridge" for thread in threading.enumerate())
    for step in range(40):
        task = asyncio.create_task(use())
        await asyncio.sleep(step * 0.0005)
        await cancel(task)
    await asyncio.sleep(0.3)
    assert sum(thread.name == "mqcluster bridge" for thread in threading.enumerate()) == threads
    # A transaction that this client still held open would be answered with "unknown".
    checking = asyncio.create_task(client.answer_checks("p", lambda _: aio.Decision.ROLLBACK))
    brokers.advance(7)
    while await client.admin.transactions():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await cancel(checking)


@with_client
async def test_handlers_run_together_on_the_loop_and_are_drained(client, brokers):
    loop = asyncio.get_running_loop()
    running = asyncio.Barrier(9)
    done = []

    async def handle(message):
        assert asyncio.get_running_loop() is loop
        await running.wait()
        await asyncio.sleep(3600 if message.body == b"0" else 0.1)
        done.append(message)

    await client.send_batch("t", [str(number) for number in range(20)])
    task = asyncio.create_task(client.consume("t", handle, group="g", concurrency=8, drain_timeout=0.5))
    await running.wait()
    await cancel(task)
    assert len(done) == 7 and (await client.admin.group("g")).lag == 13
    assert asyncio.all_tasks() == {asyncio.current_task()}


@with_client
async def test_a_handler_that_meets_another_tasks_cancellation_has_failed(client, brokers):
    async def fail():
        raise KeyError

    async def handle(message):
        if message.body:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail())
        (future := asyncio.Future()).cancel()
        await future

    await client.admin.update_group("g", max_retries=0)
    await client.send_batch("t", [b"task group", b""])
    await client.consume("t", handle, group="g", idle=0.05)
    assert [letter.error[:14] for letter in await client.admin.dead_letters("g")] == [
        "ExceptionGroup",
        "CancelledError",
    ]


@with_client
async def test_a_cancellation_that_leaves_the_client_too_still_drains(client, brokers):
    began = asyncio.Event()

    async def handle(message):
        began.set()
        await asyncio.sleep(0.7)

    async def serve():
        async with aio.connect() as own:
            await asyncio.gather(own.consume("t", handle, group="g"), own.consume("idle", handle, group="other"))

    await client.send("t", b"")
    task = asyncio.create_task(serve())
    await began.wait()
    await cancel(task)
    assert (await client.admin.group("g")).lag == 0


@with_client
async def test_an_error_of_the_group_comes_out_of_consume(client, brokers):
    await client.admin.create_topic("t")
    await client.admin.update_group("g", topic="t", tags="a")
    with pytest.raises(mqcluster.Conflict, match="filter"):
        await client.consume("t", print, group="g", tags="b")
