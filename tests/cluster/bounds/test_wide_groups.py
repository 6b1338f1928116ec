"""A group with more subscriptions and queues than one reply or one command can hold."""

from unittest.mock import patch

import pytest
import trio
from support import find_leader, read_bodies, take, until

import mqcluster
from mqcluster.cluster.auth.acl import ImpliedRights
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.handlers import groups as handlers
from mqcluster.cluster.leader.proposals import TermProposals
from mqcluster.cluster.server import time_slices
from mqcluster.cluster.server.group_listing import subscriptions_in_slices
from mqcluster.cluster.state.commands import CreateTopic, DeleteTopic, Once
from mqcluster.cluster.state.commands_groups import DeleteSubscriptions, JoinGroup, PurgeDeadLetters, ResetGroup
from mqcluster.protocol.errors import Conflict, NotFound
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.requests.groups import DeleteGroup, ShowGroup


async def subscribe(service, topic, broadcast_members):
    """Subscribe `g` without any live member."""
    async with trio.open_nursery() as nursery:
        for name in broadcast_members:
            nursery.start_soon(service.node.execute, JoinGroup("g", topic, name, EVERYTHING, 0))


@pytest.fixture
def proposed(monkeypatch):
    commands = []
    execute = TermProposals.execute

    async def noting(self, command, blob=b""):
        commands.append(command.unwrap() if isinstance(command, Once) else command)
        return await execute(self, command, blob)

    monkeypatch.setattr(TermProposals, "execute", noting)
    return commands


@pytest.fixture
async def fail_over(group, monkeypatch):
    """Give a function that has the leader stop after its first command of a kind, and then the commands `meanwhile`."""
    execute = TermProposals.execute

    def after_first(kind, leader, *meanwhile):
        async def stopping(self, command, blob=b""):
            result = await execute(self, command, blob)
            if isinstance(command.unwrap() if isinstance(command, Once) else command, kind):
                monkeypatch.setattr(TermProposals, "execute", execute)
                for each in meanwhile:
                    await execute(self, each)
                nursery.start_soon(lambda: group.stop(leader, abruptly=True))
                await trio.sleep_forever()
            return result

        monkeypatch.setattr(TermProposals, "execute", stopping)

    async with trio.open_nursery() as nursery:
        yield after_first


async def test_a_group_is_shown_in_pages(broker, client):
    topics = [f"t{number}" for number in range(5)]
    for topic in topics:
        await client.admin.create_topic(topic, 600)
        await client.admin.update_group("g", topic=topic, tags="*")
    (brokers,) = await client._cluster.find_groups(trio.current_time() + 30)
    first = await brokers.call(ShowGroup("g"), deadline=trio.current_time() + 30)
    assert (len(first.info.feeds), first.more_after) == (2, ("t1", ""))
    (listed,) = await client.admin.groups()
    assert [(each.topic, len(each.queues)) for each in listed.feeds] == [(topic, 600) for topic in topics]


async def test_a_reset_moves_every_broadcast_member_in_steps(broker, client, proposed):
    await client.admin.create_topic("t", 256)
    await client.send("t", "x")
    await subscribe(broker._broker.service, "t", [f"m{number}" for number in range(10)])
    assert (await client.admin.group("g")).lag == 10
    await client.admin.reset_group("g", "t", "latest")
    assert (await client.admin.group("g")).lag == 0
    assert [len(each.subscription_ids) for each in proposed if isinstance(each, ResetGroup)] == [4, 4, 2]


async def test_a_purge_counts_the_letters_of_all_its_steps(client, monkeypatch):
    monkeypatch.setattr(handlers, "SUBSCRIPTIONS_PER_COMMAND", 2)
    await client.admin.update_group("g", max_retries=0)
    for topic in "abc":
        await client.send(topic, "x")
        async with client.subscribe(topic, group="g") as subscription:
            (message,) = await take(subscription, 1)
            message.retry("no")
    assert await client.admin.purge("g") == 3
    assert await client.admin.dead_letters("g") == []


async def test_a_deletion_goes_on_under_the_next_leader(group, monkeypatch):
    execute = TermProposals.execute
    steps = []

    async def stop_after_the_first_step(self, command, blob=b""):
        result = await execute(self, command, blob)
        if isinstance(command, DeleteSubscriptions):
            steps.append(len(command.subscription_ids))
            if len(steps) == 1:
                nursery.start_soon(lambda: group.stop(leader, abruptly=True))
                await trio.sleep_forever()
        return result

    async with mqcluster.connect(group.addresses) as client, trio.open_nursery() as nursery:
        await client.admin.create_topic("t", 1)
        leader = await find_leader(client)
        await subscribe(group.brokers[leader]._broker.service, "t", [f"m{number}" for number in range(150)])
        monkeypatch.setattr(TermProposals, "execute", stop_after_the_first_step)
        await client.admin.delete_group("g")
        assert steps == [64, 64]
        with pytest.raises(NotFound):
            await client.admin.group("g")


@pytest.mark.parametrize("change", ["a subscription goes", "the topic grows"])
async def test_a_reset_moves_each_subscription_once_across_a_failover(change, group, proposed, fail_over):
    async with mqcluster.connect(group.addresses) as client:
        await client.admin.create_topic("t", 256)
        await client.send("t", "x")
        leader = await find_leader(client)
        service = group.brokers[leader]._broker.service
        await subscribe(service, "t", [f"m{number}" for number in range(10)])
        ids = sorted(each.id for each in service.machine.consumer_groups.subscriptions.of_group("g"))
        goes = change == "a subscription goes"
        fail_over(ResetGroup, leader, DeleteSubscriptions(ids[:1]) if goes else CreateTopic("t", 300, by_restarts=True))
        await client.admin.reset_group("g", "t", "latest")
        assert await find_leader(client) != leader
        assert [each.lag for each in (await client.admin.group("g")).feeds] == [0] * (9 if goes else 10)
        assert [moved for each in proposed if isinstance(each, ResetGroup) for moved in each.subscription_ids] == ids


async def test_a_purge_takes_and_counts_each_letter_across_a_failover(group, fail_over, monkeypatch):
    monkeypatch.setattr(handlers, "SUBSCRIPTIONS_PER_COMMAND", 2)
    async with mqcluster.connect(group.addresses) as client:
        await client.admin.update_group("g", max_retries=0)
        for topic in "abcde":
            await client.send(topic, "x")
            async with client.subscribe(topic, group="g") as subscription:
                (message,) = await take(subscription, 1)
                message.retry("no")
        leader = await find_leader(client)
        first = group.brokers[leader]._broker.service.machine.consumer_groups.subscriptions.find("g", "a", "")
        fail_over(PurgeDeadLetters, leader, DeleteSubscriptions([first.id]))
        assert await client.admin.purge("g") == 5
        assert await find_leader(client) != leader
        assert await client.admin.dead_letters("g") == []


async def test_the_next_leader_finishes_a_topics_deletion_and_spares_its_successor(group, fail_over):
    async with mqcluster.connect(group.addresses) as client:
        await client.send("t", "old")
        leader = await find_leader(client)
        service = group.brokers[leader]._broker.service
        old_id = service.machine.topics.get("t").id
        await subscribe(service, "t", [f"m{number}" for number in range(150)])
        fail_over(DeleteTopic, leader, CreateTopic("t", 1), JoinGroup("g", "t", "m149", EVERYTHING, 0))
        await client.admin.delete_topic("t")
        machine = group.brokers[await find_leader(client)]._broker.service.machine
        assert machine is not service.machine
        await until(lambda: not machine.consumer_groups.subscriptions.left_by(old_id, 1))
        await client.send("t", "new")
        assert await read_bodies(client, "t") == [b"new"]
        assert [(each.broadcast, each.lag) for each in (await client.admin.group("g")).feeds] == [("m149", 1)]


async def test_a_check_of_rights_skips_broadcast_members(broker, client):
    service = broker._broker.service
    for topic in "abc":
        await client.admin.create_topic(topic, 1)
        await subscribe(service, topic, [f"m{number}" for number in range(50)])
    rights = ImpliedRights(service.machine, service.node.log)
    names = service.machine.consumer_groups.subscriptions._by_name
    for topics, is_allowed, is_shown in [
        ("abc", True, True),
        ("ab", False, True),
        ("c", False, True),
        ("d", False, False),
    ]:
        user = User("u", admin=tuple(topics))
        with patch.object(names, "read_row", wraps=names.read_row) as read:
            assert rights.allows(user, DeleteGroup("g")) == is_allowed
            assert rights.shows_group(user, "g") == is_shown
        assert 0 < read.call_count < 20


async def test_a_listing_reads_a_page_at_most_between_rests(broker, client):
    service = broker._broker.service
    await client.admin.create_topic("t", 1)
    await subscribe(service, "t", [f"m{number}" for number in range(3 * time_slices.PAGE_ROWS)])
    subscriptions = service.machine.consumer_groups.subscriptions
    reads = []

    class Slices(time_slices.TimeSlices):
        is_over = True

        async def rest(self):
            reads.append(get.call_count)
            get.reset_mock()

    with patch.object(subscriptions, "get", wraps=subscriptions.get) as get:
        listed = [each async for each in subscriptions_in_slices(subscriptions, "g", Slices(None))]
    assert listed == subscriptions.of_group("g")
    assert max(reads) <= time_slices.PAGE_ROWS + 1


async def test_native_members_are_found_without_reading_idle_subscriptions(broker, client):
    service = broker._broker.service
    await client.send("t", "x")
    await subscribe(service, "t", [f"m{number}" for number in range(50)])
    await client.send("u", "x")
    subscriptions = service.machine.consumer_groups.subscriptions
    coordinator = service.leader.coordinator

    def has_members():
        with patch.object(subscriptions, "get", wraps=subscriptions.get) as get:
            found = coordinator.has_native_members("g")
        assert get.call_count <= 1
        return found

    assert not has_members()
    async with client.subscribe("u", group="g") as subscription:
        await take(subscription, 1)
        assert has_members()
    await until(lambda: not has_members())


async def test_the_last_of_many_readers_stops_a_shrinking(broker, client):
    await client.admin.create_topic("t", write_queues=1, read_queues=2)
    await client.admin.update_topic("t", write_queues=2)
    await client.send("t", "x", queue=1)
    await client.admin.update_topic("t", write_queues=1)
    service = broker._broker.service
    await subscribe(service, "t", [f"m{number}" for number in range(120)])
    await client.admin.reset_group("g", "t", "latest")
    await subscribe(service, "t", ["late"])
    with pytest.raises(Conflict, match="1 unread"):
        await client.admin.update_topic("t", read_queues=1)
    await client.admin.reset_group("g", "t", "latest")
    assert (await client.admin.update_topic("t", read_queues=1)).queues == 1


async def test_the_rights_on_a_wide_group_take_a_look_for_each_pattern_and_miss_no_topic(broker, client):
    service = broker._broker.service
    for topic in ("a", *(f"shop.{number}" for number in range(20)), "shop_", "z"):
        await client.admin.create_topic(topic, 1)
        await subscribe(service, topic, [""])
    rights = ImpliedRights(service.machine, service.node.log)
    patterns = ("a", "shop.*", "shop_", "z*")
    with patch.object(User, "may", autospec=True, side_effect=User.may) as may:
        assert rights.allows(User("all", admin=patterns), DeleteGroup("g"))
    assert may.call_count <= len(patterns)
    for lacking in patterns:
        assert not rights.allows(User("most", admin=tuple(set(patterns) - {lacking})), DeleteGroup("g"))
