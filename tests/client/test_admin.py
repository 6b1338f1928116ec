"""`client.admin`."""

import pytest
import trio
from support import find_leader, read_bodies, until, until_all_follow

import mqcluster
from mqcluster.protocol.net.address import free_addresses


async def test_creating_a_topic_can_be_repeated_but_not_contradicted(client):
    created = await client.admin.create_topic("t", 2)
    assert created == await client.admin.create_topic("t")
    assert created == ("t", (("default", 2, (0, 0), (0, 0), created.shares[0].usage),))
    await client.send_batch("t", [b"", b""], queue=1)
    shown = await client.admin.topic("t")
    assert (shown.end_offsets, shown.queues, shown.messages) == ((0, 2), 2, 2)
    with pytest.raises(mqcluster.Conflict, match="2 queues, not 3"):
        await client.admin.create_topic("t", 3)
    with pytest.raises(mqcluster.NotFound, match="no topic 'T'"):
        await client.admin.topic("T")
    for queues in (0, 1025, True, "4"):
        with pytest.raises(mqcluster.LimitExceeded, match="1 to 1,024"):
            await client.admin.create_topic("u", queues)


async def test_topics_are_listed_in_order_across_pages(client):
    names = ["A", "a", "a.", "a.b", "b", "|"]
    for name in reversed(names):
        await client.admin.create_topic(name, 1024)
    assert [(topic.name, topic.queues) for topic in await client.admin.topics()] == [(name, 1024) for name in names]


async def test_status_gives_each_brokers_role(group):
    async with mqcluster.connect(group.addresses) as client:
        leader = await find_leader(client)
        gone, staying = (address for address in group.addresses if address != leader)
        await group.stop(gone)

        async def settled():
            (status,) = await client.admin.status()
            roles = {member.address: member.role for member in status.members}
            lags = {member.lag for member in status.members if member.address != gone}
            return (
                roles[gone] == "unreachable"
                and {roles[leader], roles[staying]} == {"leader", "follower"}
                and lags == {0}
            )

        await until(settled)
        with pytest.raises(mqcluster.Conflict, match="cannot be reached"):
            await client.admin.transfer(gone)
        with pytest.raises(mqcluster.NotFound, match="Its brokers are"):
            await client.admin.transfer(*free_addresses(1))


async def test_the_leader_can_leave_and_the_rest_can_be_scrubbed(group):
    async with mqcluster.connect(group.addresses) as client:
        await client.send("t", b"a")
        await until_all_follow(client)
        leader = await find_leader(client)
        await client.admin.leave(leader)
        with trio.fail_after(30):
            await group.brokers[leader].wait_until_left()
        reports = await client.admin.scrub()
        assert [(r.address, r.checked_bytes > 0, r.repairs) for r in reports] == [
            (address, True, 0) for address in sorted(group.addresses) if address != leader
        ]
        with pytest.raises(mqcluster.NotFound):
            await client.admin.leave(leader)
        assert await read_bodies(client, "t") == [b"a"]


async def test_the_only_broker_cannot_leave(broker, client):
    with pytest.raises(mqcluster.Conflict, match="only voter"):
        await client.admin.leave(broker.address)
