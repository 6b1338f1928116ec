"""A client that has nothing to do with the case. It has its own process, so that the case's work cannot delay it."""

import itertools
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec
import trio

import mqcluster

TOPIC = "bystander"
SENDS_PER_SECOND = 20
_BODY = bytes(100)
_REPOSITORY = Path(__file__).parents[2]


class Send(msgspec.Struct):
    """One of the bystander's sends. Its wait counts from when it was due, even if it began later."""

    due_s: float  # since the first was due
    wait_s: float
    error: str | None  # the name of its class


@asynccontextmanager
async def bystander(servers):
    """Run the bystander for the length of the block. Gives a list, which holds its sends once the block has ended."""
    command = [sys.executable, "-m", __name__, servers]
    run = partial(trio.run_process, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_REPOSITORY)
    sends = []
    async with trio.open_nursery() as nursery:
        process = await nursery.start(run)
        await process.stdout.receive_some(1)
        yield sends
        await process.stdin.aclose()
        sends += msgspec.json.decode(b"".join([chunk async for chunk in process.stdout]), type=list[Send])


async def _send_until_stdin_closes(client):
    sends = []
    start = trio.current_time()

    async def send(due_s):
        error = None
        try:
            await client.send(TOPIC, _BODY)
        except mqcluster.Error as failure:
            error = type(failure).__name__
        sends.append(Send(due_s, trio.current_time() - start - due_s, error))

    async def keep_schedule(sending):
        for number in itertools.count():
            due_s = number / SENDS_PER_SECOND
            await trio.sleep_until(start + due_s)
            sending.start_soon(send, due_s)

    async with trio.open_nursery() as sending, trio.open_nursery() as schedule:
        schedule.start_soon(keep_schedule, sending)
        await trio.to_thread.run_sync(sys.stdin.read, abandon_on_cancel=True)
        schedule.cancel_scope.cancel()
    return sends


async def _main(servers):
    async with mqcluster.connect(servers) as client:
        await client.send(TOPIC, _BODY)  # which connects, and creates the topic
        print(flush=True)
        sys.stdout.buffer.write(msgspec.json.encode(await _send_until_stdin_closes(client)))


if __name__ == "__main__":
    trio.run(_main, sys.argv[1])
