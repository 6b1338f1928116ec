"""What a benchmark sends, and when. It knows no client, so other brokers can be given the same."""

import functools
import itertools
import json
import math
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
# A body, a shard key and a tag. A plain tuple is the quickest to unpack, inside the loops that are timed.
Record = tuple[bytes, str | None, str | None]

BODY_BYTES = 100
CHUNK_MESSAGES = 1000
TAGS = ["new", "paid", "shipped", "refunded"]
_POOL_BYTES = 8_000_000
_CHUNK_BYTES = 2_000_000
# An event loop's timers are up to a millisecond late, which would count as latency. So the end of a wait is spun.
_SPIN_S = 0.0015


@functools.cache
def body_pool(size_bytes: int) -> list[list[bytes]]:
    """Return random bodies, as lists of a thousand, or of fewer if they are large."""
    length = min(CHUNK_MESSAGES, max(1, _CHUNK_BYTES // size_bytes))
    chunk_count = _POOL_BYTES // (size_bytes * length)
    return [[os.urandom(size_bytes) for _ in range(length)] for _ in range(chunk_count)]


def chunks_of(size_bytes: int, count: int) -> Iterator[list[bytes]]:
    """Return an iterator of lists that hold `count` bodies in all."""
    pool = body_pool(size_bytes)
    return (chunk[:left] for left, chunk in zip(range(count, 0, -len(pool[0])), itertools.cycle(pool)))


def chunks_for(size_bytes: int, seconds: float) -> Iterator[list[bytes]]:
    """Return an iterator of lists of bodies, which ends `seconds` after its first."""
    return during(seconds, itertools.cycle(body_pool(size_bytes)))


def bodies_for(size_bytes: int, seconds: float) -> Iterator[bytes]:
    return during(seconds, itertools.cycle(body_pool(size_bytes)[0]))


def in_chunks(items: Sequence[T], seconds: float) -> Iterator[Sequence[T]]:
    """Go round `items`, a thousand at a time, for `seconds`."""
    chunks = [items[start : start + CHUNK_MESSAGES] for start in range(0, len(items), CHUNK_MESSAGES)]
    return during(seconds, itertools.cycle(chunks))


def during(seconds: float, items: Iterable[T]) -> Iterator[T]:
    end = time.perf_counter() + seconds
    for item in items:
        yield item
        if time.perf_counter() >= end:
            return


@functools.cache
def made_up_orders() -> list[Record]:
    """Return JSON records of 150 to 450 bytes, keyed by 3,000 customers and tagged by status."""
    rng = random.Random(0)
    orders = list[Record]()
    for number in range(20 * CHUNK_MESSAGES):
        customer = f"customer-{rng.randrange(3000)}"
        status = rng.choice(TAGS)
        lines = [{"sku": rng.randbytes(8).hex(), "cents": rng.randrange(10**5)} for _ in range(rng.randint(2, 8))]
        order = {"order": number, "customer": customer, "status": status, "lines": lines}
        orders.append((json.dumps(order).encode(), customer, status))
    return orders


async def time_on_timetable(
    send: Callable[[bytes], Awaitable[object]],
    per_second: float,
    seconds: float,
    sleep: Callable[[float], Awaitable[None]],
) -> list[float]:
    """Send one body at a time at a fixed rate. Each time runs from when it was meant to go, so a stall counts fully."""
    bodies = itertools.cycle(body_pool(BODY_BYTES)[0])
    times_s = []
    start = time.perf_counter()
    for number in range(math.ceil(per_second * seconds)):
        due = start + number / per_second
        while (early_s := due - time.perf_counter()) > 0:
            await sleep(max(0, early_s - _SPIN_S))
        await send(next(bodies))
        times_s.append(time.perf_counter() - due)
    return times_s


def percentiles_ms(times_s: Iterable[float]) -> dict[str, float]:
    ordered = sorted(times_s)
    return {f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] * 1000 for rank in (50, 99)}
