"""A cancel, or a timer that cannot be released, affects no other timer."""

from contextlib import suppress

import pytest
import trio
from support import read_all, take, until

import mqcluster
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.leader import release, set_aside, timers
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.storage.records import LogDamaged

HOUR_S = 3600


async def put_timers(client, count):
    """Send a sorted batch, which is due in the opposite order. Return the ids in order of due time."""
    await client.admin.create_topic("t", 1)
    async with client.producer() as producer:
        sends = [await producer.put("t", b"", delay=HOUR_S - number / 100) for number in range(count)]
    return [send.result().id for send in reversed(sends)]


async def test_no_release_is_built_in_vain_under_a_stream_of_cancels(clock, client, monkeypatch):
    monkeypatch.setattr(release, "_RELEASE_MESSAGES", 50)
    monkeypatch.setattr(release, "_FEW_CANCELS", 10)
    ids = await put_timers(client, 500)
    built, advanced, scanned, cancelled = [], [], [], set()
    build, advance, cancelled_in = timers.Timers._build, Schedule._advance, Schedule.cancelled_in

    async def cancel(message_id):
        with suppress(mqcluster.Conflict):
            await client.cancel(message_id)
            cancelled.add(message_id)

    async def build_among_cancels(self, plan):
        """One cancel is of a message in this release, and one of a later message."""
        built.append(await build(self, plan))
        for ahead in (10, 120):
            nursery.start_soon(cancel, ids[(50 * len(advanced) + len(built) + ahead) % len(ids)])
        await trio.sleep(0.02)
        return built[-1]

    async def all_are_released():
        return not (await client.admin.schedule_status())[0].waiting

    monkeypatch.setattr(timers.Timers, "_build", build_among_cancels)
    monkeypatch.setattr(Schedule, "_advance", lambda *given: advanced.append(0) or advance(*given))
    for message_id in ids[5::25]:
        await cancel(message_id)
    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "cancelled_in", lambda self, of: scanned.append(of) or cancelled_in(self, of))
        async with trio.open_nursery() as nursery:
            clock.jump(2 * HOUR_S)
            await until(lambda: len(advanced) >= 5)
            assert not scanned
            await until(all_are_released)
    assert [message.id for message in await read_all(client, "t")] == [id_ for id_ in ids if id_ not in cancelled]
    assert len(built) == len(advanced)


async def find_no_sound_copy(reader, damage):
    await trio.sleep_forever()


@pytest.mark.plants_bugs
@pytest.mark.parametrize("failure", [ZeroDivisionError("a bug"), LogDamaged(1)])
async def test_a_timer_that_cannot_be_released_is_set_aside_and_tried_again(
    clock, client, monkeypatch, caplog, failure
):
    monkeypatch.setattr(timers, "_REPAIR_WAIT_S", 0.01)
    monkeypatch.setattr(LogReader, "mend", find_no_sound_copy)
    bodies = [b"first", b"second", b"poison", b"fourth", b"fifth"]
    for body in bodies:
        await client.send("t", body, queue=0, delay=HOUR_S)
    read_extents = release.read_extents

    def read_or_fail(segments, extents):
        pieces = read_extents(segments, extents)
        if b"poison" in bytes(pieces[0]):
            raise failure
        return pieces

    monkeypatch.setattr(release, "read_extents", read_or_fail)
    clock.jump(HOUR_S)
    async with client.subscribe("t", start="earliest") as messages:
        assert [message.body for message in await take(messages, 4)] == [b"first", b"second", b"fourth", b"fifth"]
        assert "is set aside" in caplog.text
        monkeypatch.setattr(release, "read_extents", read_extents)
        clock.jump(set_aside.RETRY_S)
        assert (await take(messages, 1))[0].body == b"poison"
