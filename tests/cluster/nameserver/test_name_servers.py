"""Registration, expiry, and what clients make of name servers."""

import pytest
import trio
from support import read_bodies, until

import mqcluster
from mqcluster.cluster.nameserver.registry import Registry
from mqcluster.protocol.registry import EXPIRY_S, ClientId, Registration
from mqcluster.protocol.requests.name_server import ListRoutes, RegisterClients, RegisterTopics
from tests.cluster.nameserver.clusters import until_led


async def names(client):
    return [group.name for group in await client.admin.status()]


async def test_a_client_merges_name_servers_that_each_know_one_group(nothing):
    await nothing.start("ns1", "ns2")
    await nothing.start("a", namesrv=["ns1"])
    await nothing.start("b", namesrv=["ns2"])
    async with nothing.connect() as client, nothing.connect("ns2") as narrow:
        await until_led(client, "a", "b")
        assert [share.broker_group for share in (await client.admin.create_topic("t")).shares] == ["a", "b"]
        assert await names(narrow) == ["b"]


async def test_any_broker_tells_of_the_other_groups_and_nobody_needs_a_name_server_afterwards(cluster, wide):
    async with cluster.connect("a") as through_a:
        await until_led(through_a, "a", "b")
    await cluster.stop("ns1", "ns2")
    async with cluster.connect("a") as late:
        for client in (wide, late):
            assert {(await client.send("t", b"x")).broker_group for _ in range(8)} == {"a", "b"}
        assert len(await read_bodies(late, "t")) == 16


async def test_a_name_server_that_comes_up_learns_routes_and_clients_and_follows_changes(cluster, wide):
    await wide.admin.create_topic("early", 2, broker_group="b")
    await wide.send("early", b"x")
    await cluster.stop("ns1", "ns2")
    await cluster.start("ns1")

    async def shows(ask, expected):
        async def holds():
            return [row[:1] + row[2:] if ask == asking.admin.clients else row for row in await ask()] == expected

        await until(holds)

    async with cluster.connect("ns1") as asking:
        await until(lambda: asking.admin._ask_name_servers(ListRoutes))
        await shows(asking.admin.routes, [("early", "b", cluster.addresses["b"], 2, 2)])
        await wide.admin.update_topic("early", read_queues=3)
        await shows(asking.admin.routes, [("early", "b", cluster.addresses["b"], 2, 3)])
        producer = ("producer", None, None, ("b",))
        async with wide.subscribe("early", group="g"):
            await shows(asking.admin.clients, [("consumer", "g", "early", ("b",)), producer])
        await shows(asking.admin.clients, [producer])


async def test_without_a_name_server_the_leader_lists_routes_and_clients(client, broker):
    await client.send("t", b"x")
    assert await client.admin.routes() == [("t", "default", broker.address, 4, 4)]
    assert [info.kind for info in await client.admin.clients()] == ["producer"]


async def test_a_second_group_of_one_name_is_refused(cluster, wide, caplog):
    await cluster.start("c", broker_group="a")
    await until(lambda: "another broker group is registered as 'a'" in caplog.text)
    async with cluster.connect() as client:
        await until_led(client, "a", "b")
        assert (await client.admin.status())[0].leader == cluster.addresses["a"]


async def test_a_name_server_without_groups_says_so(nothing):
    await nothing.start("ns1")
    async with nothing.connect("ns1", timeout=1) as client:
        with pytest.raises(mqcluster.Unavailable, match="no running broker is registered"):
            await client.send("t", b"x")


async def test_status_shows_a_group_that_is_down(cluster, wide):
    await cluster.stop("b")
    _, down = await wide.admin.status()
    assert (down.name, down.leader, [member.role for member in down.members]) == ("b", None, ["unreachable"])


async def test_a_group_that_is_added_is_used_for_new_topics_and_read_by_running_members(cluster, wide):
    await wide.send("old", b"x")
    async with wide.subscribe("old", group="g") as messages, wide.subscribe("old") as alone:
        (await anext(messages)).ack()
        await anext(alone)
        await cluster.start("c")
        await until_led(wide, "a", "b", "c")
        assert len((await wide.admin.create_topic("new")).shares) == 3
        assert len((await wide.admin.create_topic("old")).shares) == 2
        await wide.admin.update_topic("old", 1, broker_group="c")
        await wide.send("old", b"in c", broker_group="c")
        with trio.fail_after(30):
            assert (await anext(messages)).body == (await anext(alone)).body == b"in c"


def registration(address, term, leading, group_id="id"):
    return Registration(address, "cluster", "a", group_id, term, leading, (address,))


def test_a_stale_leader_loses_and_entries_expire():
    registry = Registry()
    assert not registry.register("old", registration("h:1", 1, True), 0)
    registry.update_clients("old", RegisterClients(True, added=(ClientId("producer", "gone"),), removed=()))
    assert not registry.register("new", registration("h:2", 2, True), 1)
    registry.update_topics("new", RegisterTopics(True, changed=(("t", (4, 4)),), removed=()))
    assert not registry.register("old", registration("h:1", 1, True), 2)
    registry.update_topics("old", RegisterTopics(True, changed=(), removed=()))
    assert registry.register("new", registration("h:2", 2, True), 2)
    assert (registry.routes_after(None), registry.clients_after(None)) == ([("t", "a", "h:2", (4, 4))], [])

    registry.register("follower", registration("h:3", 2, False), 9)
    registry.expire(3 + EXPIRY_S)
    assert registry.routes_after(None) == [("t", "a", None, (4, 4))]
    registry.expire(10 + EXPIRY_S)
    assert registry.directory == ()
    registry.register("other", registration("h:4", 1, True, "another id"), 30)


@pytest.mark.parametrize("retired", [False, True])
async def test_a_group_that_nobody_lists_is_missing_only_while_a_topic_is_written_there(cluster, wide, retired):
    await wide.admin.create_topic("t", 1)
    assert await wide.admin.missing_groups() == []
    if retired:
        await wide.admin.update_topic("t", 0, broker_group="b")
    await cluster.stop("ns1", "ns2", "b")
    await cluster.start("ns1", "ns2")

    async def once_forgotten():
        async with cluster.connect() as client:
            await until_led(client, "a")
            return list(client._cluster.groups) == ["a"] and {"missing": await client.admin.missing_groups()}

    assert await until(once_forgotten) == {"missing": [] if retired else ["b"]}
