import pytest
from support import read_bodies, until

import mqcluster
from mqcluster.cluster.leader import lock_renewals
from mqcluster.cluster.leader.proposals import TermProposals
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.commits import OffsetCommitter
from tests.gateway.rocketmq.remoting import address_of, records, remote_at

PLACE = {"consumerGroup": "g", "topic": "t", "queueId": 0}


async def subscription_of(client, topic="t"):
    return next(feed for feed in (await client.admin.group("g")).feeds if feed.topic == topic)


async def test_pulls_go_through_a_queue_once_and_may_jump(client, remote):
    await client.send_batch("t", [b"%d" % n for n in range(600)])
    offset, bodies = 0, []
    while (answer := await remote.pull("g", "t", offset)).code == ResponseCode.SUCCESS:
        bodies += [record.body for record in records(answer.body)]
        offset = int(answer.fields["nextBeginOffset"])
    assert (answer.code, bodies) == (ResponseCode.PULL_NOT_FOUND, [b"%d" % n for n in range(600)])
    assert [(await remote.take("g", "t", offset))[0].offset for offset in (5, 100, 5)] == [5, 100, 5]
    moved = await remote.pull("g", "t", 601)
    assert (moved.code, moved.fields["nextBeginOffset"]) == (ResponseCode.PULL_OFFSET_MOVED, "600")


async def test_what_was_read_ahead_is_not_served_to_another_filter(client, remote):
    await client.send_batch("t", [mqcluster.Outgoing(b"", tag) for tag in "aab"])
    await remote.pull("g", "t", 0, maxMsgNums=1)
    assert [record.offset for record in records((await remote.pull("g", "t", 1, subscription="b ||")).body)] == [2]
    none = await remote.pull("g", "t", 0, subscription="c")
    assert (none.code, none.fields["nextBeginOffset"]) == (ResponseCode.PULL_RETRY_IMMEDIATELY, "3")


async def test_offsets_are_the_groups_own_and_a_native_member_goes_on_from_them(client, remote):
    assert (
        await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, {**PLACE, "setZeroIfNotFound": "false"})
    ).code == ResponseCode.QUERY_NOT_FOUND
    assert (await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, PLACE)).fields == {
        "offset": "0"
    }  # its end may have moved by the next request
    await client.send_batch("t", [b"0", b"1", b"2"])
    for offset in (3, 1, 2):
        await remote.start(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": offset}, flag=2)
    await remote.pull("g", "t", 2, sysFlag=5, commitOffset=1)  # a pull's may be stale, so it moves nothing back
    assert (await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, PLACE)).fields == {"offset": "2"}
    assert (await subscription_of(client)).lag == 1
    assert await read_bodies(client, "t", group="g") == [b"2"]


async def offset_after(remote, *commits):
    for offset in commits:
        await remote.start(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": offset}, flag=2)
    return int((await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, PLACE)).fields["offset"])


@pytest.mark.parametrize(
    ("kind", "may_seek"), [("CONSUME_PASSIVELY", False), (1, False), ("CONSUME_ACTIVELY", True), (0, True)]
)
async def test_only_a_pull_consumer_moves_an_offset_back(broker, client, remote, kind, may_seek):
    """The C++ client gives its kind as a number."""
    await client.send_batch("t", [b""] * 9)
    assert (await remote.join("a", "g", "t", consumeType=kind)).code == ResponseCode.SUCCESS
    assert await offset_after(remote, 5) == 5
    assert await offset_after(remote, 4) == (4 if may_seek else 5)
    async with remote_at(address_of(broker)) as reconnected:  # it has sent no heartbeat on this connection yet
        assert await offset_after(reconnected, 3) == (3 if may_seek else 5)


async def test_a_stale_commit_does_not_hide_the_one_that_it_goes_to_the_leader_with(nursery):
    requests = []

    async def call(request):
        requests.append(request)

    commits = OffsetCommitter(call, nursery)
    for offset in (7, 2):
        commits.add("g", "t", 0, offset, only_forward=True)
    await commits.flush("g")
    assert [request.offsets for request in requests] == [((0, 7),)]


@pytest.mark.parametrize(("model", "keeps_offsets"), [("BROADCASTING", False), (0, False), (1, True)])
async def test_the_message_model_is_a_name_or_a_number(client, remote, model, keeps_offsets):
    assert (await remote.join("a", "g", "t", messageModel=model)).code == ResponseCode.SUCCESS
    assert bool(await client.admin.groups()) == keeps_offsets


async def test_members_hear_of_each_other_and_leave_with_their_connections(broker, client, remote):
    await remote.join("a", "g", "t")
    async with remote_at(address_of(broker)) as other:
        await until(lambda: len(remote.told) == 1)
        await other.join("b", "g", "t")
        await until(lambda: len(remote.told) == 2)
        assert await remote.members("g") == list((await subscription_of(client)).members) == ["a", "b"]
        with pytest.raises(mqcluster.Conflict, match="2 live members"):
            await client.admin.delete_group("g")
    await until(lambda: len(remote.told) == 3)
    assert await remote.members("g") == ["a"]
    await remote.call(RequestCode.UNREGISTER_CLIENT, {"clientID": "a", "consumerGroup": "g"})

    async def is_empty():
        return not await remote.members("g")

    await until(is_empty)


async def test_a_group_does_not_mix_the_two_kinds_of_member(client, remote):
    async with client.subscribe("t", group="g"):
        commit = await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": 0})
        for refusal in (await remote.join("a", "g", "t"), await remote.pull("g", "t"), commit):
            assert "cannot have both" in refusal.remark
    assert (await remote.join("a", "g", "t")).code == ResponseCode.SUCCESS
    with pytest.raises(mqcluster.Conflict, match="cannot have both"):
        await read_bodies(client, "t", group="g")


async def test_a_new_filter_is_refused_while_a_member_has_the_old(broker, client, remote):
    await remote.join("a", "g", "t", "paid")
    async with remote_at(address_of(broker)) as other:
        refusal = await other.join("b", "g", "t", "refunded")
        assert "'paid'" in refusal.remark
        assert "'refunded'" in refusal.remark
        assert await other.members("g") == ["a"]
    assert (await remote.join("a", "g", "t", "refunded")).code == ResponseCode.SUCCESS
    assert (await subscription_of(client)).filter == "refunded"


async def test_a_lock_has_one_holder_until_it_is_given_back_or_lapses(client, remote, monkeypatch):
    await remote.join("a", "g", "t")
    assert [await remote.lock(name, "g", "t") for name in "aba"] == [True, False, True]
    assert (await subscription_of(client)).queues[0].owner == "a"
    await remote.lock("b", "g", "t", RequestCode.UNLOCK_BATCH_MQ)
    assert not await remote.lock("b", "g", "t")
    await remote.lock("a", "g", "t", RequestCode.UNLOCK_BATCH_MQ)
    assert [await remote.lock(name, "g", "t") for name in "ba"] == [True, False]
    monkeypatch.setattr(lock_renewals, "LOCK_S", 0.0)
    assert await remote.lock("a", "g", "t")


async def test_a_lock_outlasts_the_connection_of_the_groups_only_member(broker, client, remote):
    async with remote_at(address_of(broker)) as first:
        await first.join("a", "g", "t")
        assert await first.lock("a", "g", "t")

    async def has_left():
        return not (await subscription_of(client)).members

    await until(has_left)
    await remote.join("b", "g", "t")
    assert not await remote.lock("b", "g", "t")


async def test_a_lock_has_not_lapsed_while_its_holder_waits_for_the_answer(remote, monkeypatch):
    """The rival asks after the lock is in the state, and before the first request has gone on."""
    execute = TermProposals.execute
    rival_got_it = []

    async def let_a_rival_ask(self, command, blob=b""):
        monkeypatch.setattr(TermProposals, "execute", execute)
        await execute(self, command, blob)
        rival_got_it.append(await remote.lock("b", "g", "t"))

    await remote.join("b", "g", "t")
    monkeypatch.setattr(TermProposals, "execute", let_a_rival_ask)
    assert await remote.lock("a", "g", "t")
    assert rival_got_it == [False]


async def test_a_message_is_retried_then_dead_then_redriven(client, remote):
    receipt = await client.send("t", b"poison", tag="paid")
    await remote.join("a", "g", "t")
    (record,) = await remote.take("g", "t")
    unique_id = record.properties["UNIQ_KEY"]
    for retries in (1, 2):
        assert (await remote.send_back("g", record, 0, limit=2)).code == ResponseCode.SUCCESS
        (record,) = await remote.take("g", "%RETRY%g", retries - 1)
        assert (record.retries, record.properties["RETRY_TOPIC"]) == (retries, "t")
    await remote.send_back("g", record, 0, limit=2)
    ((message, *_),) = await client.admin.dead_letters("g")
    assert (message.id, message.topic, message.tag, message.attempt) == (receipt.id, "t", "paid", 3)
    assert await read_bodies(client, "%DLQ%g") == [b"poison"]
    assert await client.admin.redrive("g") == 1
    (record,) = await remote.take("g", "%RETRY%g", 2)
    assert (record.retries, record.properties["UNIQ_KEY"]) == (0, unique_id)
    assert (await subscription_of(client)).retrying == 0


async def test_the_message_that_is_sent_back_is_found_however_it_reached_its_queue(client, remote):
    await client.send_batch("t", [b"0", b"1", b"2"])
    await client.send("t", b"3", delay_level=1)
    await client.send_batch("t", [b"4", b"5"])
    found = []
    while len(found) < 6:
        found += await remote.take("g", "t", len(found))
    for group, topic in (("g", "t"), ("other", "unknown")):
        for record in found:
            assert (await remote.send_back(group, record, -1, topic=topic)).code == ResponseCode.SUCCESS
        assert await read_bodies(client, f"%DLQ%{group}") == [record.body for record in found]


async def test_a_deleted_group_takes_its_retries_with_it(client, remote):
    await client.send("t", b"")
    await remote.send_back("g", (await remote.take("g", "t"))[0], 1)
    await remote.take("g", "%RETRY%g")
    await client.admin.delete_group("g")
    answer = await remote.pull("g", "%RETRY%g")
    assert (answer.code, answer.body) == (ResponseCode.PULL_RETRY_IMMEDIATELY, b"")


async def test_a_reset_is_refused_while_consumers_run_that_would_undo_it(client, remote):
    await remote.join("one", "g", "t")
    with pytest.raises(mqcluster.Conflict, match="Stop them first"):
        await client.admin.reset_group("g", "t", "earliest")
