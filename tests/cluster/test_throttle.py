"""Reads of the cold log yield to callers who wait for each send."""

import math

from support import read_bodies

from mqcluster.cluster.leader import throttle


async def test_a_cold_read_is_paced_only_while_small_sends_arrive(broker, client, monkeypatch):
    monkeypatch.setattr(throttle, "_COLD_BYTES", 0)
    spent, spend = [], throttle.ReaderThrottle.spend
    monkeypatch.setattr(throttle.ReaderThrottle, "spend", lambda pace, size: (spent.append(size), spend(pace, size)))
    bodies = [bytes([number]) * 100_000 for number in range(20)]
    for body in bodies:
        await client.send("t", body, queue=0)
    assert await read_bodies(client, "t") == bodies and not spent

    monkeypatch.setattr(throttle, "_THROTTLED_FOR_S", math.inf)
    await client.send("other", b"small")
    assert await read_bodies(client, "t") == bodies
    assert sum(spent) >= 2_000_000 and max(spent) <= throttle.THROTTLED_REPLY_BYTES
