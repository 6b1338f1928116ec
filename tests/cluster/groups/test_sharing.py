"""Members that join, leave, die or fall silent."""

import pytest
import trio
from support import fast_forward, take, until

import mqcluster
from mqcluster.client.consumer import committer, member
from mqcluster.cluster.leader import coordinator
from mqcluster.protocol.groups import FENCED, LEAVING
from mqcluster.protocol.requests.groups import ListDeadLetters
from mqcluster.protocol.requests.members import Acknowledge, Poll
from mqcluster.protocol.requests.sessions import Abandon
from tests.cluster.groups.members import bare_member, feed, fill, numbers, owed, until_feed, until_shared


@pytest.fixture
def short_leases(monkeypatch):
    for module in (coordinator, member):
        monkeypatch.setattr(module, "SYNC_PERIOD_S", 0.2)
    monkeypatch.setattr(member, "MEMBER_LEASE_S", 0.8)
    monkeypatch.setattr(coordinator, "LEASE_S", 1.2)
    monkeypatch.setattr(coordinator, "_LEASE_CHECK_S", 0.05)


@pytest.fixture
def endless_leases(monkeypatch):
    monkeypatch.setattr(coordinator, "LEASE_S", 3600)


async def test_members_of_one_process_share_the_queues_and_a_surplus_one_stands_by(client):
    await client.admin.create_topic("t", 2)
    async with client.subscribe("t", group="g") as first, client.subscribe("t", group="g") as second:
        owners = await until_shared(client, first, second)
        await fill(client, 4, queues=2)
        assert sorted(numbers(await take(first, 2) + await take(second, 2))) == [0, 1, 2, 3]
        assert await owed(client) == []
        assert await until_shared(client, first, second) == owners


async def test_a_stand_by_takes_over_where_a_leaving_member_stopped(client, endless_leases):
    await fill(client, 3)
    seen = []
    async with trio.open_nursery() as nursery, client.subscribe("t", group="g") as first:
        (await take(first, 2))[1].ack()
        nursery.start_soon(lambda: client.consume("t", seen.append, group="g"))
        await until_feed(client, lambda info: len(info.members) == 2)
        assert seen == []

        async def stop_when_done():
            await until(lambda: len(seen) == 2)
            nursery.cancel_scope.cancel()

        nursery.start_soon(stop_when_done)
    assert [(message.body, message.attempt) for message in seen] == [(b"0", 1), (b"2", 1)]


async def test_joining_and_leaving_move_only_what_they_must(client, endless_leases):
    await client.admin.create_topic("t", 6)
    async with client.subscribe("t", group="g") as first, client.subscribe("t", group="g") as second:
        two = await until_shared(client, first, second)
        async with client.subscribe("t", group="g") as third:
            three = await until_shared(client, first, second, third)
        again = await until_shared(client, first, second)
    for owners in (two, again):
        assert [new for old, new in zip(owners, three, strict=True) if old != new] == [third.member_id] * 2


async def test_a_queue_moves_only_once_the_message_in_hand_is_settled(client):
    await fill(client, 2, queues=2)
    async with client.subscribe("t", group="g") as first:
        held = await take(first, 2)
        async with client.subscribe("t", group="g") as second:
            await trio.sleep(0.1)
            assert {queue.owner for queue in (await feed(client)).queues} == {first.member_id}
            for message in held:
                message.ack()
            await first.commit()
            await until_shared(client, first, second)
    assert await owed(client) == []


async def test_a_message_that_its_reader_has_passed_over_does_not_pin_the_queue(client, monkeypatch):
    monkeypatch.setattr(committer, "_ABANDON_S", 0.1)
    await fill(client, 2, queues=2)
    async with client.subscribe("t", group="g") as first:
        await take(first, 2)
        async with client.subscribe("t", group="g") as second, trio.open_nursery() as nursery:
            nursery.start_soon(first.receive)
            assert (await take(second, 1))[0].attempt == 1
            nursery.cancel_scope.cancel()


async def test_a_closed_connection_frees_its_queues_at_once(broker, client, endless_leases):
    await fill(client, 2, queues=2)
    async with bare_member(broker) as dying:
        assert len(dying.grants) == 2
    async with client.subscribe("t", group="g") as heir:
        assert sorted(numbers(await take(heir, 2))) == [0, 1]


async def test_a_silent_member_loses_its_queue_and_is_fenced(broker, client, short_leases):
    await fill(client, 2)
    async with bare_member(broker) as silent:
        epoch = silent.grants[0].epoch
        async with client.subscribe("t", group="g") as heir:
            assert numbers(await take(heir, 2)) == [0, 1]
            failure, ack = (0, epoch, 1, 1, False, "late"), (0, epoch, (0, 1))
            assert await silent.settle([failure], [ack], releases=[(0, epoch)]) == ((FENCED,), (0,))
            assert (await silent.ask(Poll(silent.feed_id, silent.name, [(0, epoch, 0)], 10, 0.0))).batches == ()
            assert (await feed(client)).queues[0].owner == heir.member_id
    assert await owed(client) == [0, 1]


async def test_a_slow_handler_keeps_its_lease(client, short_leases):
    await fill(client, 1)
    async with client.subscribe("t", group="g") as slow:
        (message,) = await take(slow, 1)
        assert await owed(client, idle=1.6) == []
        message.ack()
        await slow.commit()


async def test_a_member_that_is_cut_off_hands_out_nothing_after_its_lease(relayed, short_leases, clock):
    client, relay = relayed
    await fill(client, 2)
    async with client.subscribe("t", group="g") as subscription:
        await take(subscription, 1)
        relay.lose_replies = True
        await fast_forward(clock, member.MEMBER_LEASE_S)
        with trio.move_on_after(0.1) as waiting:
            await subscription.receive()
        relay.mend()
        assert waiting.cancelled_caught
        assert numbers(await take(subscription, 1)) == [1]


async def test_a_member_that_is_cancelled_while_it_joins_leaves_no_ghost(client, endless_leases, monkeypatch):
    await fill(client, 1)
    note_heartbeat = coordinator.Coordinator._note_heartbeat
    with monkeypatch.context() as patch, trio.CancelScope() as joining:
        patch.setattr(coordinator.Coordinator, "_note_heartbeat", lambda *a: joining.cancel() or note_heartbeat(*a))
        await owed(client)
    assert joining.cancelled_caught
    await until_feed(client, lambda info: not info.members)


async def test_a_withdrawn_heartbeat_does_not_undo_the_leaving_that_follows_it(
    broker, client, endless_leases, monkeypatch
):
    # A session that yielded between the two would start the heartbeat before it is withdrawn.
    monkeypatch.setattr("mqcluster.cluster.server.session.REQUESTS_AT_ONCE", 10_000)
    await fill(client, 1)
    async with bare_member(broker) as leaver:
        await leaver.settle(releases=[(0, leaver.grants[0].epoch)])
        await leaver.sync(LEAVING)
        await leaver.settle(releases=[(0, grant.epoch) for grant in leaver.grants])
        for request_id in range(1000, 1020):
            leaver.connection.send_request(request_id, leaver.heartbeat())
            leaver.connection.send_request(0, Abandon(request_id))
            await leaver.sync(LEAVING)
            assert (await feed(client)).members == ()


async def test_a_changed_filter_ends_a_consumer_with_one_error_after_its_handlers_finish(client):
    await fill(client, 1)

    async def handler(message):
        await client.admin.update_group("g", topic="t", tags="new")
        await trio.sleep(0.1)

    with pytest.raises(mqcluster.Conflict, match="'new'"):
        await client.consume("t", handler, group="g", concurrency=8)
    await until_feed(client, lambda info: not info.lag and not info.members)


async def test_odd_requests_from_an_owner_change_nothing_and_stop_nothing(broker, client):
    await fill(client, 2)
    big, last_stream, last_subscription = 2**63 - 1, 2**16 - 1, 2**32 - 1
    async with bare_member(broker) as odd:
        epoch = odd.grants[0].epoch
        for parts in (
            {"acks": [(0, epoch, ())]},
            {"acks": [(0, epoch, (1, 0))]},
            {"acks": [(0, epoch, (-1, 1))]},
            {"acks": [(0, epoch, (0, "1"))]},
            {"failures": [(0, epoch, 2, 1, False, "")]},
            {"failures": [(big, epoch, 0, 1, False, "")]},
            {"failures": [(0, epoch, 0, 0, False, "")]},
            {"trials": [(0, epoch, (9, 0, 1, False))]},
            {"releases": [(0,)]},
            {"acks": [(0, epoch, (0, 2**64 - 1))]},
            {"acks": [(big, big, (0, 1))]},
            {"trials": [(big, big, None)]},
            {"releases": [(big, big)]},
        ):
            with pytest.raises(mqcluster.ProtocolError):
                await odd.settle(**parts)
        await odd.settle(acks=[(0, epoch, (0, big)), (1, epoch, (0, 1)), (last_stream, big, (0, 1))])
        await odd.settle(
            trials=[(0, epoch, (0, big, 1, True)), (last_stream, big, None)], releases=[(last_stream, big)]
        )
        await odd.ask(Poll(odd.feed_id, odd.name, [(last_stream, big, big), (0, epoch, big)], big, 0.0))
        failure, ack = (last_stream, big, big, 1, True, ""), (last_stream, big, (0, 1))
        await odd.ask(Acknowledge(last_subscription, "", [failure], [ack], (), ()))
        assert (await odd.ask(ListDeadLetters("g", 0, big))).letters == ()
    last_id = (await client.send("other", b"")).id[:9].ljust(24, "f")
    assert await client.admin.purge("g", last_id) == await client.admin.redrive("g", last_id) == 0
    assert await owed(client) == [0, 1]
