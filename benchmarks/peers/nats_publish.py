"""Publishing to NATS JetStream. Where nats-py offers several ways, each is measured."""

import asyncio
import itertools
import time
from functools import partial

import cbor2

from benchmarks.bench import LABELS, TOPIC, BenchError, bodies_for, chunks_for, percentiles_ms, time_each
from benchmarks.peers.nats_cluster import expect_stored, on_stream

_SEND_S = 1.0
_WINDOW = 4000  # as publish_async's
_WIDE_WINDOW = 16_000


class Window:
    """Raw publishes whose acknowledgements come to one inbox, where they are counted and not parsed."""

    def __init__(self, nc):
        self.inbox = nc.new_inbox()
        self.acked = 0
        self._nc = nc
        self._wanted = 0
        self._refusal = None
        self._reached = asyncio.Event()

    async def __aenter__(self):
        self._subscription = await self._nc.subscribe(self.inbox, cb=self._on_ack)
        return self

    async def __aexit__(self, *_):
        await self._subscription.unsubscribe()

    async def _on_ack(self, message):
        self.acked += 1
        if not message.data.startswith(b'{"stream"'):
            self._refusal = message
        if self.acked == self._wanted:
            self._reached.set()

    async def wait_for(self, acks):
        if self.acked < acks:
            self._wanted = acks
            self._reached.clear()
            await self._reached.wait()
        if self._refusal:
            raise BenchError(f"NATS refused a message: {self._refusal}")


async def publish_raw(nc, chunks, size=_WINDOW, routes=((TOPIC, None),)):
    """Publish with about `size` messages in flight, cycling through (subject, headers). Return how many."""
    sent = 0
    async with Window(nc) as window:
        for chunk in chunks:
            for body, (subject, headers) in zip(chunk, itertools.cycle(routes)):
                await nc.publish(subject, body, window.inbox, headers)
            sent += len(chunk)
            await asyncio.sleep(0)  # nats-py writes to the socket from another task
            await window.wait_for(sent - size)
        await window.wait_for(sent)
    return sent


async def _publish_async(nc, chunks):
    js = nc.jetstream()
    sent = 0
    for chunk in chunks:
        for body in chunk:
            await js.publish_async(TOPIC, body)
        sent += len(chunk)
    await js.publish_async_completed()
    return sent


async def _publish_with_few_acks(nc, chunks):
    sent = asked = 0
    async with Window(nc) as window:
        for *bodies, last in chunks:
            for body in bodies:
                await nc.publish(TOPIC, body)
            await nc.publish(TOPIC, last, window.inbox)
            sent = sent + len(bodies) + 1
            asked = asked + 1
            await asyncio.sleep(0)
            await window.wait_for(asked - _WIDE_WINDOW // (len(bodies) + 1))
        await window.wait_for(asked)
    return sent


async def _rate(nc, publish, source):
    start = time.perf_counter()
    count = await publish(nc, source)
    elapsed_s = time.perf_counter() - start
    await expect_stored(nc, count)
    return count / elapsed_s


def _rates(bench, size_bytes, ways):
    seconds = bench.seconds(_SEND_S)
    return {name: on_stream(bench, _rate, way, chunks_for(size_bytes, seconds)) for name, way in ways.items()}


def pipelined(bench, size_bytes):
    raw = {f"raw, window {size:,}": partial(publish_raw, size=size) for size in (_WINDOW, _WIDE_WINDOW)}
    return _rates(bench, size_bytes, {"publish_async": _publish_async, **raw})


def few_acks(bench, size_bytes):
    return _rates(bench, size_bytes, {"rate": _publish_with_few_acks})


def keyed(bench):
    """The tag is in the subject, where the server can filter by it. The key is there too, or in a header."""
    routes = {
        "key in the subject": [(f"{TOPIC}.{tag}.{key}", None) for key, tag in LABELS],
        "key in a header": [(f"{TOPIC}.{tag}", {"key": key}) for key, tag in LABELS],
    }
    return _rates(bench, 100, {name: partial(publish_raw, size=_WIDE_WINDOW, routes=routes[name]) for name in routes})


def packed(bench, size_bytes):
    """Each NATS message is a CBOR array of bodies, as our batches are. The rate counts bodies."""

    def rate(per_message):
        bodies = itertools.chain.from_iterable(chunks_for(size_bytes, bench.seconds(_SEND_S)))
        batches = ([cbor2.dumps(batch)] for batch in zip(*[bodies] * per_message, strict=False))
        return on_stream(bench, _rate, partial(publish_raw, size=32), batches) * per_message

    # Sizes that fit in NATS's default limit of 1 MiB a message.
    counts = (1000, 5000) if size_bytes <= 200 else (100, 500)
    return {f"{count:,} to a message": rate(count) for count in counts}


def one_at_a_time(bench):
    """A raw publish and its acknowledgement, which is less work than `js.publish`."""

    async def measure(nc):
        async def send(body):
            wanted = window.acked + 1
            await nc.publish(TOPIC, body, window.inbox)
            await window.wait_for(wanted)

        async with Window(nc) as window:
            times_s = await time_each(send, bodies_for(100, bench.seconds(1.5 * _SEND_S)))
        await expect_stored(nc, len(times_s))
        return percentiles_ms(times_s)

    return on_stream(bench, measure)


async def _tasks_on_js_publish(nc, sources):
    send = partial(nc.jetstream().publish, TOPIC)

    async def keep_sending(bodies):
        sent = 0
        for body in bodies:
            await send(body)
            sent += 1
        return sent

    return sum(await asyncio.gather(*map(keep_sending, sources)))


async def _tasks_on_inboxes(nc, sources):
    async def keep_sending(bodies):
        async with Window(nc) as window:
            for sent, body in enumerate(bodies, 1):
                await nc.publish(TOPIC, body, window.inbox)
                await window.wait_for(sent)
        return window.acked

    return sum(await asyncio.gather(*map(keep_sending, sources)))


def concurrent(bench, tasks):
    ways = {"js.publish": _tasks_on_js_publish, "raw, an inbox each": _tasks_on_inboxes}
    return {
        name: on_stream(bench, _rate, way, [bodies_for(100, bench.seconds(_SEND_S)) for _ in range(tasks)])
        for name, way in ways.items()
    }
