"""What a broker group does about the changes to consumer groups and topics that it has missed."""

from support import take, until

from mqcluster.cluster.state.commands_groups import JoinGroup
from mqcluster.protocol.requests.groups import RemoveMember
from mqcluster.protocol.requests.rocketmq import GetOffset, SetOffsets
from mqcluster.protocol.requests.topics import DeleteTopic, LocateTopic
from mqcluster.testing.hooks import lead_clock
from tests.cluster.nameserver.test_shared_settings import add_group, owed, until_known


def service(cluster, name):
    return cluster.brokers[name]._broker.service


async def sync(cluster, name, other):
    """Do at once what the leader's duty does within a few seconds."""
    await service(cluster, name).leader.settings_sync.catch_up_with([other], "")


async def ask(client, group, request):
    return await client.admin._call(client._cluster.group(group), request)


async def begin_while_b_is_down(cluster, wide):
    await wide.send("t", "0", broker_group="b")
    await cluster.stop("b")
    async with cluster.connect() as client, client.subscribe("t", group="g", start="latest"):
        pass


async def test_a_start_that_a_broker_group_missed_holds_with_the_name_servers_down(cluster, wide):
    await begin_while_b_is_down(cluster, wide)
    await cluster.stop("ns1", "ns2")
    await add_group(cluster, wide, "b", "a")
    await wide.send("t", "1", broker_group="b", queue=0)
    async with wide.subscribe("t", group="g", start="latest") as messages:
        await wide.send("t", "2", broker_group="b", queue=0)
        (await take(messages, 1))[0].ack()
        await messages.commit()
        await cluster.start("ns1", "ns2")
        assert (await take(messages, 1))[0].body == b"1"
    assert await owed(wide) == [1]


async def test_a_start_that_a_broker_group_missed_holds_while_the_first_is_down(cluster, wide):
    await begin_while_b_is_down(cluster, wide)
    await cluster.stop("a")
    await add_group(cluster, wide, "b")
    await wide.send("t", "1", broker_group="b")
    async with wide.subscribe("t", group="g", start="latest"):
        await until(lambda: service(cluster, "b").machine.consumer_groups.subscriptions.find("g", "t", ""))
    await add_group(cluster, wide, "a", "b")
    await sync(cluster, "b", "a")
    assert await owed(wide) == [1]


async def delete_while_b_is_away(cluster, wide):
    """Only `a` has the topic. `b` has a copy of the settings, and no name server lists it at the deletion."""
    await wide.admin.create_topic("t", broker_group="a")
    await wide.admin.update_group("g", max_retries=0)
    await cluster.stop("b", "ns1", "ns2")
    await cluster.start("ns1", "ns2")
    await until(lambda: not service(cluster, "a").view().directory)
    async with cluster.connect("a") as client:
        await client.admin.delete_group("g")
    await add_group(cluster, wide, "b", "a")
    await sync(cluster, "b", "a")


async def test_a_deleted_group_stays_deleted_when_a_broker_group_returns(cluster, wide):
    await delete_while_b_is_away(cluster, wide)
    await sync(cluster, "a", "b")
    assert await wide.admin.groups() == []


async def test_a_removed_member_is_not_copied_back_but_a_new_one_is_copied(cluster, wide):
    """`remove_member` reaches `a` first, which asks `b` before it is removed there."""
    await wide.admin.create_topic("t")
    assert await owed(wide, broadcast="m") == []
    subscriptions = service(cluster, "a").machine.consumer_groups.subscriptions
    await ask(wide, "a", RemoveMember("g", "m"))
    await sync(cluster, "a", "b")
    assert subscriptions.find("g", "t", "m") is None
    await wide.admin.remove_member("g", "m")
    assert (await wide.admin.group("g")).feeds == ()

    node = service(cluster, "b").node
    await node.execute(JoinGroup("g", "t", "m", ("tags", "*"), 0, node.time.latest_ms() + 1000))
    await sync(cluster, "a", "b")
    assert subscriptions.find("g", "t", "m") is not None


async def test_a_new_group_does_not_get_the_retry_limit_of_a_deleted_one(cluster, wide):
    await delete_while_b_is_away(cluster, wide)
    await wide.send("u", "0", broker_group="b")
    async with wide.subscribe("u", group="g") as messages:
        (await take(messages, 1))[0].retry()
    assert await wide.admin.dead_letters("g") == []


async def test_a_new_topic_does_not_get_the_groups_of_a_deleted_one(cluster, wide):
    """`delete_topic` reaches `a` first, and a running producer creates the topic there before it reaches `b`."""
    await wide.admin.create_topic("t")
    assert await owed(wide, tags="old") == []
    for number, group in enumerate("ab"):
        await ask(wide, group, DeleteTopic("t", (await ask(wide, group, LocateTopic("t"))).topic_id))
        await wide.send("t", str(number), broker_group=group)
    assert await owed(wide, start="earliest") == [0, 1]


async def test_a_lite_pull_consumer_chooses_its_own_start_in_each_broker_group(cluster, wide):
    """Pull and lite-pull consumers do not subscribe to a retry topic."""
    await wide.admin.create_topic("t", 1)
    await wide.send("t", "old", broker_group="b")
    await ask(wide, "a", SetOffsets("g", "t", ((0, 0),), False))
    await sync(cluster, "b", "a")
    assert (await ask(wide, "b", GetOffset("g", "t", 0))).offset is None


async def test_latest_gives_no_old_message_when_two_broker_groups_clocks_differ(cluster, wide):
    await wide.admin.create_topic("t")
    await until_known(cluster, "b", "a")
    lead_clock(service(cluster, "b"), 30)
    await wide.send("t", "0", broker_group="b")
    lead_clock(service(cluster, "b"), 60)
    node = service(cluster, "a").node
    await node.execute(JoinGroup("g", "t", "", ("tags", "*"), None, node.time.latest_ms()))
    assert await owed(wide) == []


async def test_a_changed_level_setting_reaches_a_broker_group_that_copied_the_old_one(cluster, wide):
    await cluster.stop("b")
    await add_group(cluster, wide, "c", "a")
    for setting, levels_ms in (("1h", (3_600_000,)), ("2h", (7_200_000,))):
        await cluster.stop("a")
        await cluster.start("a", delay_levels=setting)
        await until(lambda expected=levels_ms: service(cluster, "c").machine.schedule.levels_ms == expected)
