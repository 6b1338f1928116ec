"""A leader writes large messages past the page cache only while nobody reads."""

import pytest
from support import read_bodies

from mqcluster.protocol.limits import KIB
from mqcluster.replication import page_cache
from mqcluster.storage.log import CommitLog


@pytest.fixture
def written(monkeypatch):
    """Collect whether each round was to stay in the cache."""
    cached = []
    perform = CommitLog.perform
    monkeypatch.setattr(CommitLog, "perform", lambda log, work: cached.append(work.cached) or perform(log, work))
    return cached


async def test_large_messages_pass_the_cache_until_one_is_read_and_again_once_the_reader_has_gone(
    clock, client, written
):
    bodies = [bytes([number]) * 300 * KIB for number in range(4)]

    async def is_cached(body):
        written.clear()
        await client.send("t", body, queue=0)
        return all(written)

    await client.send("t", bodies[0], queue=0)
    assert not await is_cached(bodies[1])
    assert await read_bodies(client, "t") == bodies[:2]
    assert await is_cached(bodies[2])
    clock.jump(page_cache._WANTED_FOR_S + 1)
    await client.admin.find_messages("t", "none")  # the index reads a little of the log for this, which does not count
    assert not await is_cached(bodies[3])
    assert await is_cached(b"small")
    assert await read_bodies(client, "t") == [*bodies, b"small"]


async def test_small_messages_stay_in_the_cache_however_many_they_are(client, written):
    for _ in range(2):
        written.clear()
        await client.send_batch("t", [bytes(100)] * 4000)
    assert written and all(written)
