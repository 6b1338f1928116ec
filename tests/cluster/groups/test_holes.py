"""A queue in which thousands of messages are unacknowledged between acknowledged ones."""

import pytest

import mqcluster
from mqcluster.cluster.leader import owed as owed_module
from mqcluster.protocol.groups import LEAVING, Failure
from tests.cluster.groups.members import bare_member, feed, offsets_in, owed

COUNT = 3000
EVEN = list(range(0, COUNT, 2))


@pytest.fixture(params=[COUNT, 100], ids=["one batch", "many batches"])
async def topic(client, request):
    await client.admin.create_topic("t", 1)
    for start in range(0, COUNT, request.param):
        numbers = range(start, start + request.param)
        await client.send_batch("t", [mqcluster.Outgoing(str(number), tag=f"t{number % 3}") for number in numbers])


async def acknowledge_the_odd_ones(broker):
    async with bare_member(broker) as member:
        await member.poll(COUNT)
        assert await member.settle(acks=[(0, member.epoch, tuple(range(1, COUNT + 1)))]) == ((), False)
        await member.sync(LEAVING)


@pytest.mark.parametrize("tags", ["*", "t0"])
async def test_the_next_member_gets_just_the_holes(broker, client, topic, monkeypatch, tags):
    monkeypatch.setattr(owed_module, "_ENTRIES_PER_REPLY", 333)
    await acknowledge_the_odd_ones(broker)
    assert (await feed(client)).lag == len(EVEN)
    assert broker._broker.service.machine.consumer_groups.offsets._acks._children.first(), "the row must be divided"
    await client.admin.update_group("g", topic="t", tags=tags)
    assert await owed(client, tags=tags) == [number for number in EVEN if tags == "*" or number % 3 == 0]


async def test_acknowledgements_from_another_epoch_do_not_count(broker, client, topic):
    async with bare_member(broker) as member:
        await member.poll(COUNT)
        assert await member.settle(acks=[(0, member.epoch + 1, tuple(range(COUNT)))]) == ((), True)
    assert (await feed(client)).lag == COUNT


async def test_a_poll_names_the_retries_in_place_of_what_it_delivers(broker, client, topic, monkeypatch):
    monkeypatch.setattr(owed_module, "_ENTRIES_PER_REPLY", 300)
    async with bare_member(broker) as member:
        leased = (await member.poll(COUNT)).leased
        for start in range(0, 1000, 250):
            await member.settle([Failure(0, member.epoch, offset, 1, True, "") for offset in range(start, start + 250)])
        await member.settle(releases=leased)
        cursor = 0
        while cursor < 1000:
            reply = await member.poll(COUNT)
            end = reply.leased[0].bounds[-1]
            assert offsets_in(reply.leased) == list(range(cursor, end))
            assert [retry.offset for retry in reply.in_place] == list(range(cursor, min(end, 1000)))
            assert len(reply.in_place) <= 301
            cursor = end
