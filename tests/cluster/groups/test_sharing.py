"""Members that share messages, and join, leave, die or fall silent."""

from functools import partial

import pytest
import trio
from support import fast_forward, take, until

import mqcluster
from mqcluster.client.consumer import member
from mqcluster.client.producer.send_pipeline import SendPipeline
from mqcluster.cluster.leader.sharing.liveness import Liveness
from mqcluster.cluster.leader.sharing.roster_writer import RosterWriter
from mqcluster.protocol.groups import FENCED, LEAVING, STAYING, Failure
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.requests.groups import ListDeadLetters
from mqcluster.protocol.requests.members import Acknowledge, Claim, Heartbeat, Poll, Receipt, Trial
from mqcluster.protocol.requests.sessions import Abandon
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.util.tasks import background
from tests.cluster.groups.members import (
    SlowJobs,
    bare_member,
    feed,
    fill,
    holdings,
    numbers,
    owed,
    shorten_leases,
    until_feed,
)


@pytest.fixture
def short_leases(monkeypatch):
    shorten_leases(monkeypatch, 0.9)


@pytest.fixture
def endless_leases(monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.leader.sharing.liveness.LEASE_S", 3600)


@pytest.mark.parametrize("queues", [1, 4])
async def test_every_free_handler_gets_a_job_and_no_member_holds_more(client, queues):
    await fill(client, 40, queues)
    jobs = SlowJobs()
    async with background() as nursery:
        for members in range(1, 6):
            jobs.start_member(nursery, client, concurrency=3)
            await until(lambda members=members: len(jobs.running) == 3 * members)
            assert list((await holdings(client)).values()) == [3] * members
        jobs.end(0)
        await until(lambda: len(jobs.running) == 15)
        await until_feed(client, lambda info: info.lag == 39 and info.held == (3,) * 5)


async def test_a_fast_reader_gets_whole_batches_and_gives_them_back_when_it_stalls(client):
    await client.admin.create_topic("t", 1)
    for start in range(0, 20_000, 500):
        await client.send_batch("t", map(str, range(start, start + 500)))
    async with client.subscribe("t", group="g") as stalling:
        async for message in stalling:
            if int(message.body) == 10_000:
                break
            message.ack()
        assert message.batch.count == 500
        await until_feed(client, lambda info: info.held == (1,))
        assert await owed(client) == list(range(10_001, 20_000))


async def test_a_reader_asks_for_so_many_and_settles_each_later(client):
    await fill(client, 6)
    await client.admin.update_group("g", retry_delays=[3600])
    async with client.subscribe("t", group="g", prefetch=4) as subscription:
        first = await subscription.receive(3)
        assert (numbers(first), (await feed(client)).held) == ([0, 1, 2], (3,))
        assert numbers(await subscription.receive(3)) == [3]
        assert await subscription.receive(3, wait=0.05) == []
        first[0].retry()
        first[1].release()
        first[2].ack()
        await subscription.commit()
        again = await take(subscription, 3)
        assert sorted((int(each.body), each.attempt) for each in again) == [(1, 1), (4, 1), (5, 1)]


async def test_what_arrives_after_a_reader_stopped_waiting_goes_back(client):
    await client.admin.create_topic("t", 1)
    async with client.subscribe("t", group="g") as gone_quiet:
        assert await gone_quiet.receive(5, wait=0.05) == []
        await fill(client, 3)
        async with client.subscribe("t", group="g") as other:
            assert sorted(numbers(await take(other, 3))) == [0, 1, 2]


async def test_two_thousand_members_come_and_go_in_few_log_entries_and_disturb_nobody(
    broker, client, endless_leases, monkeypatch
):
    await fill(client, 2, queues=512)
    commands = []
    write_some = RosterWriter._write_some
    monkeypatch.setattr(RosterWriter, "_write_some", lambda writer: commands.append(None) or write_some(writer))
    async with bare_member(broker) as first:
        running = (await first.poll(1)).leased
        for state, members in ((STAYING, 2001), (LEAVING, 1)):
            for number in range(2000):
                join = first.join._replace(member_id=f"member-{number}", state=state)
                first.connection.send_request(1000 + number, Heartbeat(join))
            for _ in range(2000):
                await first.connection.reply()
            assert len((await feed(client)).members) == members
        assert len(commands) < 1000
        assert await first.sync() is None, "it was never asked what it holds"
        assert await first.settle(acks=running) == ((), False)


async def test_a_leaving_member_gives_back_what_it_has_not_settled(client, endless_leases):
    await fill(client, 3)
    seen = []
    async with background() as nursery:
        async with client.subscribe("t", group="g") as first:
            (await take(first, 2))[1].ack()
            nursery.start_soon(lambda: client.consume("t", seen.append, group="g"))
            await until(lambda: seen)
        await until(lambda: len(seen) == 2)
    assert [(message.body, message.attempt) for message in seen] == [(b"2", 1), (b"0", 1)]


async def test_a_closed_connection_frees_its_messages_at_once(broker, client, endless_leases):
    await fill(client, 2, queues=2)
    async with bare_member(broker) as dying:
        assert len((await dying.poll(2)).leased) == 2
        assert await owed(client) == []
    async with client.subscribe("t", group="g") as heir:
        assert sorted(numbers(await take(heir, 2))) == [0, 1]


async def test_a_withdrawn_poll_frees_what_it_leased(broker, client):
    await fill(client, 2)
    async with bare_member(broker) as fickle:
        await fickle.poll(2, with_receipt=False)
        await fickle.ask(Receipt(fickle.feed_id, fickle.name, fickle.session, fickle.polls, is_wanted=False))
        assert await owed(client) == [0, 1]


async def test_a_silent_member_keeps_what_it_may_be_handling_and_gets_nothing_new(broker, client, short_leases):
    await fill(client, 3)
    async with bare_member(broker) as silent, client.subscribe("t", group="g") as other:
        running = (await silent.poll(1)).leased
        await silent.poll(1, with_receipt=False)
        assert numbers(await take(other, 2)) == [2, 1]
        await client.send("t", "3")
        assert (await silent.poll(1)).leased == ()
        assert (await holdings(client))["bare"] == 1
        assert await silent.sync(claimed=running) == running
        assert await silent.settle(acks=running) == ((), False)


@pytest.mark.parametrize("why", ["its lease ends", "its host is dead"])
async def test_a_silent_member_is_fenced_and_blames_nothing_but_its_success_counts(
    broker, client, short_leases, monkeypatch, why
):
    await fill(client, 2)
    await client.admin.update_group("g", max_retries=0)
    if why == "its host is dead":
        monkeypatch.setattr(Connection, "host_answers", lambda connection: False)
    async with bare_member(broker, lease_ms=1 if why == "its lease ends" else 3_600_000) as silent:
        await silent.poll(2)
        await silent.settle(trial=Trial(0, 0, 1, False))
        async with client.subscribe("t", group="g") as heir:
            first, second = await take(heir, 2)
            assert (first.attempt, second.attempt) == (1, 1)
            failure = Failure(0, silent.epoch, 1, 1, False, "late")
            assert await silent.settle([failure], [(0, silent.epoch, (0, 1))]) == ((FENCED,), True)
            assert await silent.sync(claimed=[(0, silent.epoch, (0, 2))]) == ()
            assert await silent.settle([failure]) == ((FENCED,), False)
            first.retry()
    assert (await feed(client)).dead_letters == 0
    assert await owed(client) == [1]


@pytest.mark.parametrize("call", ["consume", "subscribe"])
async def test_a_suspect_that_succeeded_is_not_blamed_when_the_next_message_kills(broker, client, monkeypatch, call):
    await fill(client, 2)
    await client.admin.update_group("g", max_retries=0)
    async with bare_member(broker) as dying:
        await dying.poll(1)
    await until_feed(client, lambda info: not info.members)
    monkeypatch.setattr("mqcluster.client.consumer.intake.Pace.ahead", lambda *_: 10)  # so both come at once
    (share,) = broker._broker.service.leader.coordinator.shares_of("g")
    to_blame = []  # if the process died as each message began

    def handle(message):
        (running,) = share.members.values()
        to_blame.append(running.trial and running.trial.offset)
        message.ack()

    if call == "consume":
        await client.consume("t", handle, group="g", idle=0)
    else:
        async with client.subscribe("t", group="g", idle=0) as subscription:
            async for message in subscription:
                handle(message)
    assert to_blame == [0, None]


async def test_a_slow_handler_keeps_its_lease(client, short_leases):
    await fill(client, 1)
    async with client.subscribe("t", group="g") as slow:
        (message,) = await take(slow, 1)
        assert await owed(client, idle=1.6) == []
        message.ack()
        await slow.commit()


async def test_a_member_that_is_cut_off_hands_out_nothing_after_its_lease(client, short_leases, monkeypatch, clock):
    monkeypatch.setattr("mqcluster.cluster.leader.sharing.liveness.LEASE_S", 3600)
    await fill(client, 1)
    async with client.subscribe("t", group="g") as subscription:
        with monkeypatch.context() as patch:
            patch.setattr(member.Member, "heartbeat", lambda *arguments: None)
            await fast_forward(clock, member.MEMBER_LEASE_S)
            async with background() as nursery:
                nursery.start_soon(lambda: take(subscription, 1))
                await until_feed(client, lambda info: info.held == (1,))
                await trio.sleep(0.1)
                assert nursery.child_tasks
        subscription._membership.current.heartbeat(STAYING)
        assert numbers(await take(subscription, 1)) == [0]


async def test_a_member_that_is_cancelled_while_it_joins_leaves_no_ghost(client, endless_leases, monkeypatch):
    await fill(client, 1)
    note_heartbeat = Liveness.note_heartbeat
    with monkeypatch.context() as patch, trio.CancelScope() as joining:
        patch.setattr(Liveness, "note_heartbeat", lambda *a: joining.cancel() or note_heartbeat(*a))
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
        await leaver.sync(LEAVING)
        for request_id in range(1000, 1020):
            leaver.connection.send_request(request_id, leaver.heartbeat())
            leaver.connection.send_request(0, Abandon(request_id))
            await leaver.sync(LEAVING)
            assert (await feed(client)).members == ()


async def test_a_filter_changes_under_running_members_and_the_old_one_may_still_join(client):
    await client.admin.create_topic("t", 1)
    async with client.subscribe("t", group="g", tags="old") as running:
        await client.admin.update_group("g", topic="t", tags="new")
        for number, tag in enumerate(("old", "new")):
            await client.send("t", str(number), tag=tag)
        assert await owed(client, tags="old") == [1]
        await client.admin.update_group("g", topic="t", tags="new || newer")
        assert numbers(await take(running, 1)) == [1]
        with pytest.raises(mqcluster.Conflict, match="'new \\|\\| newer'"):
            await owed(client, tags="old")


async def test_a_temporary_broadcast_member_gets_what_is_new_and_leaves_nothing_behind(client):
    await fill(client, 1)
    subscribe = partial(client.subscribe, "t", group="g", broadcast=True)
    async with subscribe() as first, subscribe() as second:
        await client.send("t", "1")
        assert numbers(await take(first, 1) + await take(second, 1)) == [1, 1]
        assert len((await client.admin.group("g")).feeds) == 2
    assert (await client.admin.group("g")).feeds == ()


async def test_odd_requests_from_a_member_change_nothing_and_stop_nothing(broker, client):
    await fill(client, 2)
    big, last_stream, last_subscription = 2**63 - 1, 2**16 - 1, 2**32 - 1
    async with bare_member(broker) as odd:
        await odd.poll(2)
        epoch = odd.epoch
        for parts in (
            {"acks": [(0, epoch, ())]},
            {"acks": [(0, epoch, (1, 0))]},
            {"acks": [(0, epoch, (-1, 1))]},
            {"acks": [(0, epoch, (0, "1"))]},
            {"acks": [(0, epoch, (0, 2**64 - 1))]},
            {"acks": [(big, big, (0, 1))]},
            {"failures": [(big, epoch, 0, 1, False, "")]},
            {"failures": [(0, epoch, 0, 0, False, "")]},
            {"releases": [(0, epoch, (0, 1, 2))]},
            {"late_acks": [(0, epoch, (1, 1))]},
            {"trial": (big, 0, 1, False)},
            {"successes": [-1]},
        ):
            with pytest.raises(mqcluster.ProtocolError):
                await odd.settle(**parts)
        nowhere = [(0, epoch, (2, big)), (1, epoch, (0, 1)), (last_stream, big, (0, 1))]
        assert await odd.settle([(0, epoch, 2, 1, False, "")], nowhere, releases=nowhere) == ((FENCED,), True)
        await odd.settle(trial=(last_stream, big, 1, True))
        await odd.ask(odd.heartbeat(claim=Claim(big, nowhere)))
        await odd.ask(Poll(last_subscription, "", big, big, 1, 0.0))
        failure = (last_stream, big, big, 1, True, "")
        await odd.ask(Acknowledge(last_subscription, "", big, [failure], nowhere))
        assert (await odd.ask(ListDeadLetters("g", 0, big))).letters == ()
    last_id = (await client.send("other", b"")).id[:9].ljust(24, "f")
    assert await client.admin.purge("g", last_id) == await client.admin.redrive("g", last_id) == 0
    assert await owed(client) == [0, 1]


async def test_ordered_keys_of_one_queue_run_on_any_members_and_stay_in_order_when_it_grows(client):
    await client.admin.create_topic("t", 1)
    for number in range(12):
        if number == 6:
            await client.admin.update_topic("t", write_queues=5)
        await client.send("t", str(number), shard_key=str(number % 3))
    assert sum(map(bool, (await client.admin.topic("t")).end_offsets)) > 1
    jobs = SlowJobs()
    async with background() as nursery:
        for _ in range(4):
            jobs.start_member(nursery, client, ordered=True, concurrency=2)
        for first in range(0, 12, 3):
            await until(lambda: len(jobs.running) >= 3)
            await until_feed(client, lambda info, first=first: info.lag == 12 - first)
            assert sorted(jobs.running) == [first, first + 1, first + 2]
            for number in list(jobs.running):
                jobs.end(number)


async def test_a_request_that_is_being_filled_keeps_a_key_in_order_when_the_write_count_changes(client, monkeypatch):
    await client.admin.create_topic("t", 2)
    keys = {(queue_for_key(key, 2), queue_for_key(key, 3)): key for key in map(str, range(50))}
    async with client.producer() as producer:
        await (await producer.put("t", "0", shard_key=keys[0, 0]))
        with monkeypatch.context() as patch:
            patch.setattr(SendPipeline, "wake", lambda pipeline: None)  # as if the pipeline were full
            await producer.put("t", "1", shard_key=keys[0, 0])
            await producer.put("t", "2", shard_key=keys[1, 0])
            await client.admin.update_topic("t", write_queues=3)
            await until(lambda: "t" not in client._routes.known)
            await producer.put("t", "3", shard_key=keys[1, 0])
        for pipeline in producer._sender.pipelines.values():
            pipeline.wake()
    handled = []
    await client.consume("t", handled.append, group="g", ordered=True, idle=0)
    assert numbers(message for message in handled if message.shard_key == keys[1, 0]) == [2, 3]


async def test_keyed_order_leaves_messages_without_a_key_free(client):
    await client.admin.create_topic("t", 1)
    for number, key in enumerate([None, "k", None, "k"]):
        await client.send("t", str(number), shard_key=key)
    assert await owed(client, "keyed", ordered="keyed") == [0, 1, 2]
    assert await owed(client, "ordered", ordered=True) == [0, 1]


async def test_the_operator_sees_which_member_holds_which_message(client):
    receipts = await fill(client, 3)
    async with client.subscribe("t", group="g") as first, client.subscribe("t", group="g") as second:
        (await take(first, 1))[0].retry(delay=0)
        await first.commit()
        await until_feed(client, lambda info: info.queues[0].offset == 1)
        await take(second, 3)
        held = await client.admin.held_messages("g")
        assert sorted((each.id, each.offset, each.attempt, each.member) for each in held) == [
            (receipt.id, offset, 1 if offset else 2, second.member_id) for offset, receipt in enumerate(receipts)
        ]
        assert len(await client.admin.held_messages("g", limit=2)) == 2


@pytest.mark.parametrize("tags", ["*", "even"])
async def test_a_whole_batch_is_acknowledged_but_for_what_was_retried(client, tags):
    await client.admin.create_topic("t", 1)
    await client.send_batch("t", [mqcluster.Outgoing(str(n), tag="odd" if n % 2 else "even") for n in range(10)])
    await client.admin.update_group("g", retry_delays=[3600])
    async with client.subscribe("t", group="g", tags=tags) as subscription:
        batch = await subscription.receive_batch()
        assert list(map(int, batch.bodies)) == list(range(0, 10, 1 if tags == "*" else 2))
        assert [message.offset for message in batch.messages()] == list(map(int, batch.bodies))
        batch.messages()[2].retry()
        batch.ack()
        assert not await subscription.receive_batch(wait=0)
    info = await feed(client)
    assert (info.lag, info.retrying) == (1, 1)
