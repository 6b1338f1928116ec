"""Cancelling timers while a backlog of them is released."""

import random
from datetime import UTC, datetime, timedelta

import trio

import mqcluster
from benchmarks.bench import expect, paced
from benchmarks.stress.case import case

_TIMERS = 20_000
_BODY = bytes(1000)
_CANCELS_PER_SECOND = 100
_LATE_S = 1.0


@case("20,000 timers fall due, while 100 of them are cancelled each second")
async def timers_and_cancels(scene):
    client = scene.client
    due_at = datetime.now(UTC) + timedelta(seconds=1 + scene.bench.seconds(2))
    async with client.producer() as producer:
        sends = [await producer.put("due", _BODY, deliver_at=due_at) for _ in range(scene.bench.count(_TIMERS))]
    ids = [send.result().id for send in sends]
    await client.send("other", b"", deliver_at=due_at + timedelta(milliseconds=1))
    log_bytes = (await client.admin.status())[0].log_bytes
    cancelled = set()

    async def cancel(message_id):
        try:
            await client.cancel(message_id)
            cancelled.add(message_id)
        except mqcluster.Conflict:
            pass

    async def keep_cancelling(nursery):
        victims = random.Random(0).sample(ids, len(ids))
        async for number in paced(len(victims), _CANCELS_PER_SECOND, trio.sleep):
            nursery.start_soon(cancel, victims[number])

    async with trio.open_nursery() as cancels, trio.open_nursery() as pacing:
        pacing.start_soon(keep_cancelling, cancels)
        async with client.subscribe("other", start="earliest") as messages:
            await anext(messages)
        late_s = (datetime.now(UTC) - due_at).total_seconds()
        pacing.cancel_scope.cancel()
    grown_bytes = (await client.admin.status())[0].log_bytes - log_bytes
    async with client.subscribe("due", start="earliest", idle=0.5) as messages:
        delivered = sorted([message.id async for message in messages])
    expect("exactly the timers that were not cancelled came, once", delivered == sorted(set(ids) - cancelled), True)
    expect(f"another topic's timer, {late_s:.1f} s late, came within {_LATE_S:g} s", late_s < _LATE_S, True)
    expect("the log grew by about one copy", grown_bytes < 1.5 * len(ids) * len(_BODY) + 100_000, True)
    return f"another topic's timer was {late_s * 1000:.0f} ms late"
