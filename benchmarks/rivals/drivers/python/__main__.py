"""The workloads, for any `Client`. The requests and replies are described in ../__init__.py."""

import asyncio
import base64
import importlib
import itertools
import math
import sys
import time
import traceback
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from benchmarks.bench import expect
from benchmarks.ours.shop_process import Tally, Till
from benchmarks.ours.sustained import random_keys
from mqcluster.cli.bench.inputs import (
    BODY_BYTES,
    bodies_for,
    body_pool,
    chunks_for,
    during,
    in_chunks,
    time_on_timetable,
)
from mqcluster.cli.bench.workloads import TASKS

_BODY = bytes(BODY_BYTES)


class Reading:
    """Reads in a task until it has `total` messages, which may be set later."""

    def __init__(self, reader):
        self.total = math.inf
        self.first_at = None
        self.done_at = asyncio.create_task(self._read(reader))

    async def _read(self, reader):
        read_bytes = 0
        while read_bytes < self.total * BODY_BYTES:
            read_bytes += await reader.poll()
            if read_bytes and not self.first_at:
                self.first_at = time.perf_counter()
        await reader.settle()
        expect("bytes read", read_bytes, self.total * BODY_BYTES)
        return time.perf_counter()

    async def finish(self, count):
        self.total = count
        return [count, count / (await self.done_at - self.first_at)]


class Request(AsyncExitStack):
    """Each verb is a method. Leaving the block closes what it opened."""

    held = None

    def __init__(self, library, address, topic, seconds, argument):
        super().__init__()
        self._library = library
        self._address = address
        self._seconds = float(seconds)
        self._argument = argument
        self._topic, _, count = topic.partition("*")
        self._topics = [library.Client.numbered(self._topic, n) for n in range(int(count))] if count else [topic]
        self._clients = []
        self.push_async_callback(lambda: asyncio.gather(*(client.close() for client in self._clients)))

    async def _connect(self, mode):
        self._clients.append(client := await self._library.Client(self._address, mode).open())
        return client

    async def _read(self, client):
        reader = await client.subscribe(self._topic)
        self.push_async_callback(reader.close)
        reading = Reading(reader)
        self.callback(reading.done_at.cancel)
        return reading

    def _chunks(self, size_bytes):
        topics = itertools.cycle(self._topics)
        chunks = [[(next(topics), body, None, None) for body in chunk] for chunk in body_pool(size_bytes)]
        return during(self._seconds, itertools.cycle(chunks))

    async def _put_all(self, client, chunks, **options):
        count = 0
        for chunk in chunks:
            await client.put(chunk, **options)
            await asyncio.sleep(0)
            count += len(chunk)
        await client.flush()
        return count

    async def _pipelined(self, mode, chunks):
        client = await self._connect(mode)
        first = await self._put_all(client, [[(topic, _BODY, None, None) for topic in self._topics]])
        start = time.perf_counter()
        count = await self._put_all(client, chunks)
        return [first + count, count / (time.perf_counter() - start)]

    async def put(self):
        return await self._pipelined("pipelined", self._chunks(int(self._argument)))

    async def spread(self):
        return await self._pipelined("spread", self._chunks(BODY_BYTES))

    async def records(self):
        lines = (await asyncio.to_thread(Path(self._argument).read_text)).splitlines()
        records = (map(base64.b64decode, line.split(" ")) for line in lines)
        label = partial(self._library.Client.label, self._topic)
        items = [label(body, key.decode() or None, tag.decode() or None) for body, key, tag in records]
        return await self._pipelined("pipelined", in_chunks(items, self._seconds))

    async def dedup(self):
        client = await self._connect("pipelined")
        count = 0
        start = time.perf_counter()
        for bodies in chunks_for(BODY_BYTES, self._seconds):
            await client.put_unique(self._topic, bodies, random_keys(len(bodies)))
            await asyncio.sleep(0)
            count += len(bodies)
        await client.flush()
        return [count, count / (time.perf_counter() - start)]

    async def till(self):
        send = partial((await self._connect("awaited")).send_order, self._topic)
        till = Till(float(self._argument.split()[0]), self._seconds)
        await send(*till.greeting())
        await asyncio.sleep(till.seconds_to_start())
        for order in till.orders():
            await send(*order)
        return [till.count]

    async def watch(self):
        tally = Tally()
        reader = await (await self._connect("awaited")).watch(self._topic, self._argument.split()[1], tally.handle)
        self.push_async_callback(reader.close)
        while not tally.is_complete:
            await reader.poll()
        return tally.report()

    async def send(self):
        send = partial((await self._connect("awaited")).send, self._topic)
        await send(_BODY)
        times_s = await time_on_timetable(send, float(self._argument), self._seconds, asyncio.sleep)
        return [1 + len(times_s), *times_s]

    async def tasks(self, mode="awaited", method="send"):
        async def connect():
            send = partial(getattr(await self._connect(mode), method), self._topic)
            await send(_BODY)
            return send

        async def keep_sending(send, bodies):
            count = 0
            for body in bodies:
                await send(body)
                count += 1
            return count

        sends = await asyncio.gather(*(connect() for _ in range(int(self._argument))))
        sources = [bodies_for(BODY_BYTES, self._seconds) for _ in range(TASKS)]
        start = time.perf_counter()
        count = sum(await asyncio.gather(*map(keep_sending, itertools.cycle(sends), sources)))
        return [len(sends) + count, count / (time.perf_counter() - start)]

    async def commit(self):
        return await self.tasks("transactional", "commit")

    async def consume(self):
        client = await self._connect("pipelined")
        count = await self._put_all(client, self._chunks(BODY_BYTES))
        return await (await self._read(client)).finish(count)

    async def together(self):
        client = await self._connect("pipelined")
        chunks = self._chunks(BODY_BYTES)
        await self._put_all(client, [[(self._topic, _BODY, None, None)]])
        reading = await self._read(client)
        while not (reading.first_at or reading.done_at.done()):  # noqa: ASYNC110 - before the clock starts
            await asyncio.sleep(0.001)
        start = time.perf_counter()
        count = await self._put_all(client, chunks)
        await reading.finish(1 + count)
        return [1 + count, count / (await reading.done_at - start)]

    async def release(self):
        client = await self._connect("pipelined")
        reading = await self._read(client)
        count = await self._put_all(client, self._chunks(BODY_BYTES), due_ms=int(self._argument))
        expect("the arrival of a timer before all were stored", reading.first_at, None)
        return await reading.finish(count)

    async def hold(self):
        Request.held = await self._library.Client(self._address, "failover").open()
        await self._send_until_stored()
        return []

    async def resume(self):
        self._clients.append(self.held)
        return [await self._send_until_stored()]

    async def _send_until_stored(self):
        start = time.perf_counter()
        while True:
            try:
                await self.held.send(self._topic, _BODY)
                return time.perf_counter() - start
            except Exception:
                if time.perf_counter() > start + self._seconds:
                    raise
            await asyncio.sleep(0.01)


async def main(name):
    library = importlib.import_module(f"{__package__}.{name}_client")
    print([], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        verb, *words = line.rstrip("\n").split(" ", 4)
        try:
            async with Request(library, *words) as request:
                reply = await getattr(request, verb)()
        except Exception as error:  # noqa: BLE001 - it is the reply
            traceback.print_exc()
            reply = repr(error).replace("\n", " ")
        print(reply, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
