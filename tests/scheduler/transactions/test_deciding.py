"""A transaction's message is visible if and only if it committed, and the first decision stands."""

from datetime import UTC, datetime, timedelta

import pytest
import trio
from support import fast_forward, find_leader, read_all, read_bodies, take

import mqcluster
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.request_reply import SendReply
from mqcluster.protocol.requests.transactions import DecideTransactions, ListTransactions, PollChecks
from mqcluster.protocol.transactions import COMMITTED, FORGOTTEN, MAX_VERDICTS_PER_REQUEST, UNKNOWN


async def deferred(client, body=b"m", topic="t", **options):
    async with client.transaction(topic, body, producer_group="g", **options) as txn:
        txn.defer()
    return txn


async def test_a_clean_exit_commits_the_message_with_its_id_and_attributes(client):
    options = {"tag": "paid", "keys": ["k"], "shard_key": "s", "properties": {"a": "1"}}
    async with client.transaction("t", b"m", producer_group="g", **options) as txn:
        assert await read_all(client, "t") == []
    (message,) = await read_all(client, "t")
    assert (message.id, message.body, message.offset) == (txn.id, b"m", 0)
    assert {name: getattr(message, name) for name in options} == options
    assert await client.admin.transactions() == []


async def test_a_rollback_an_exception_and_a_deferral_publish_nothing(client):
    async with client.transaction("t", b"rolled back", producer_group="g") as txn:
        await txn.rollback()
    with pytest.raises(KeyError):
        async with client.transaction("t", b"raised", producer_group="g"):
            raise KeyError
    await deferred(client, b"deferred")
    assert await read_all(client, "t") == []
    listed = [(i.message.body, i.producer_group, i.state, i.checks) for i in await client.admin.transactions()]
    assert listed == [(b"raised", "g", "undecided", 0), (b"deferred", "g", "undecided", 0)]


async def test_transactions_that_begin_together_are_decided_apart(client):
    committed = {}

    async def run(number):
        async with client.transaction("t", b"%d" % number, producer_group="g", tag=str(number), queue=0) as txn:
            if number % 3:
                await trio.sleep(number % 4 / 100)
                committed[txn.id] = (b"%d" % number, str(number))
            else:
                await txn.rollback()

    async with trio.open_nursery() as nursery:
        for number in range(90):
            nursery.start_soon(run, number)
    messages = await read_all(client, "t")
    assert [message.offset for message in messages] == list(range(60))
    assert {message.id: (message.body, message.tag) for message in messages} == committed


async def test_a_decision_may_be_repeated_but_not_contradicted(client):
    kept, dropped, admin = await deferred(client, b"kept"), await deferred(client, b"dropped"), client.admin
    for decide in (kept.commit, dropped.rollback) * 2:
        await decide()
    await admin.commit_transaction(kept.id)
    await admin.rollback_transaction(dropped.id)
    with pytest.raises(mqcluster.Conflict, match="already committed"):
        await kept.rollback()
    with pytest.raises(mqcluster.Conflict, match="already rolled back"):
        await dropped.commit()
    with pytest.raises(mqcluster.Conflict, match="already rolled back"):
        await admin.resume_transaction(dropped.id)
    assert await read_bodies(client, "t") == [b"kept"]


async def test_of_racing_decisions_one_kind_wins_and_the_other_is_told(broker, client):
    txns = [await deferred(client) for _ in range(10)]
    won = {txn.id: [] for txn in txns}

    async def decide(admin, name, txn_id):
        try:
            await getattr(admin, f"{name}_transaction")(txn_id)
        except mqcluster.Conflict:
            return
        won[txn_id].append(name)

    async with mqcluster.connect(broker.address) as other, trio.open_nursery() as nursery:
        for txn in txns:
            for admin in (client.admin, other.admin):
                nursery.start_soon(decide, admin, "commit", txn.id)
                nursery.start_soon(decide, admin, "rollback", txn.id)
    assert all(names in (["commit"] * 2, ["rollback"] * 2) for names in won.values())
    visible = sorted(message.id for message in await read_all(client, "t"))
    assert visible == [txn_id for txn_id, names in won.items() if "commit" in names]


@pytest.mark.parametrize("delay", [{"delay": 0.2}, {"delay_level": 1}])
async def test_a_delay_counts_from_the_commit(client, delay):
    await client.admin.set_levels("200ms")
    txn = await deferred(client, tag="late", **delay)
    await trio.sleep(0.25)
    assert await read_all(client, "t") == []
    earliest = datetime.now(UTC) + timedelta(milliseconds=195)
    await txn.commit()
    await txn.commit()
    async with client.subscribe("t") as messages:
        (message,) = await take(messages, 1)
    assert (message.id, message.tag) == (txn.id, "late")
    assert min(datetime.now(UTC), message.due_at) >= earliest
    assert sum(lane.waiting for lane in await client.admin.schedule_status()) == 0
    assert len(await read_all(client, "t")) == 1


async def test_a_committed_delay_is_cancelled_by_the_transaction_id(client):
    txn = await deferred(client, delay=3600)
    await txn.commit()
    assert sum(lane.waiting for lane in await client.admin.schedule_status()) == 1
    await client.cancel(txn.id)
    await txn.commit()
    assert sum(lane.waiting for lane in await client.admin.schedule_status()) == 0


async def test_the_largest_body_is_listed_and_committed(client):
    bodies = [bytes([number]) * MAX_BODY_BYTES for number in range(2)]
    txns = [await deferred(client, body, queue=0) for body in bodies]
    assert [info.message.body for info in await client.admin.transactions()] == bodies
    async with trio.open_nursery() as nursery:
        for txn in txns:
            nursery.start_soon(txn.commit)
    assert sorted(await read_bodies(client, "t")) == bodies


async def test_deleting_a_topic_rolls_its_transactions_back(client):
    orphan, other = await deferred(client), await deferred(client, topic="other")
    await client.admin.delete_topic("t")
    await client.admin.create_topic("t")
    assert [info.id for info in await client.admin.transactions()] == [other.id]
    with pytest.raises(mqcluster.Conflict, match="Deleting its topic"):
        await orphan.commit()
    assert await read_all(client, "t") == []


async def test_a_commit_whose_outcome_is_unknown_can_be_repeated(relayed, clock, nursery):
    client, relay = relayed
    txn = await deferred(client, timeout=2)
    relay.lose_replies = True
    nursery.start_soon(fast_forward, clock, 2)
    with pytest.raises(mqcluster.UnknownOutcome):
        await txn.commit()
    relay.mend()
    await client.admin.commit_transaction(txn.id)
    assert await read_bodies(client, "t") == [b"m"]


async def test_a_failover_between_any_two_steps_changes_nothing(group):
    async with mqcluster.connect(group.addresses) as client:

        async def fail_over():
            leader = await find_leader(client)
            await group.stop(leader, abruptly=True)
            await group.start(leader)

        async with client.transaction("t", b"m", producer_group="g") as txn:
            await fail_over()
            assert await read_all(client, "t") == []
        await fail_over()
        await txn.commit()
        with pytest.raises(mqcluster.Conflict):
            await txn.rollback()
        assert [message.id for message in await read_all(client, "t")] == [txn.id]


async def test_misuse_is_refused_by_name(client):
    with pytest.raises(mqcluster.InvalidRequest, match="producer group"):
        client.transaction("t", b"m", producer_group="no spaces")
    with pytest.raises(mqcluster.InvalidRequest, match="dedup_key"):
        client.transaction("t", b"m", producer_group="g", dedup_key="k")
    with pytest.raises(mqcluster.InvalidRequest, match="checker"):
        await client.answer_checks("g", None)
    with pytest.raises(mqcluster.InvalidRequest, match="not a message id"):
        await client.admin.commit_transaction("42")
    with pytest.raises(mqcluster.NotFound, match="no transaction"):
        await client.admin.commit_transaction((await client.send("t", b"plain")).id)
    with pytest.raises(mqcluster.InvalidRequest, match="has been used"):
        async with await deferred(client):
            pass


async def test_odd_arguments_get_an_answer_and_stop_nothing(broker, client):
    txn = await deferred(client)
    position, largest = int(txn.id[8:], 16), 2**63 - 1
    malformed = [
        DecideTransactions((1,)),
        DecideTransactions(((position, COMMITTED),)),
        DecideTransactions(((position, FORGOTTEN, 0),)),
        DecideTransactions(((-1, COMMITTED, 0),)),
        DecideTransactions(((2**63, COMMITTED, 0),)),
        DecideTransactions(((position, UNKNOWN, 0),) * (MAX_VERDICTS_PER_REQUEST + 1)),
        SendReply("caller", 1, "e" * 1001),
    ]
    async with connect_to(broker.address, load_credentials()) as (connection, _):
        for request in malformed:
            with pytest.raises(ProtocolError):
                await connection.ask(request)
        with pytest.raises(mqcluster.InvalidRequest):
            await connection.ask(PollChecks("a\0b", "checker"))
        assert (await connection.ask(DecideTransactions(()))).rows == ()
        strays = ((0, COMMITTED, 0), (largest, COMMITTED, 0), (position + 1, COMMITTED, 0))
        assert (await connection.ask(DecideTransactions(strays))).rows == (FORGOTTEN,) * 3
        await connection.ask(DecideTransactions(((position, UNKNOWN, largest),)))
        assert (await connection.ask(ListTransactions(largest))).rows == ()
    assert [info.checks for info in await client.admin.transactions()] == [0]
    await txn.commit()
    assert await read_bodies(client, "t") == [b"m"]


async def test_a_client_splits_a_crowd_of_transactions_into_the_half_batches_that_brokers_take(client, monkeypatch):
    async def transact():
        async with client.transaction("t", b"", producer_group="p", queue=0):
            pass

    async def crowd():
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(transact)

    await transact()
    monkeypatch.setattr("mqcluster.cluster.handlers.send_checks.MAX_HALF_BATCH_MESSAGES", 8)
    with monkeypatch.context() as patch:
        patch.setattr("mqcluster.client.producer.records.MAX_HALF_BATCH_MESSAGES", 8)
        await crowd()
    assert (await client.admin.topic("t")).messages == 21
    with pytest.raises(ExceptionGroup) as raised:
        await crowd()
    assert raised.group_contains(mqcluster.LimitExceeded, match="a half batch is limited")
