"""These producers are not told what became of a decision, so no check may overrule a commit that is still to come."""

import pytest
import trio
from support import lone_broker, read_bodies, until

from mqcluster.client.producer import back_check
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.testing.hooks import lead_clock
from tests.gateway.rocketmq.conftest import OPTIONS
from tests.gateway.rocketmq.remoting import address_of, records, remote_at

UNKNOWN, COMMIT, ROLLBACK = 0, 8, 12
IMMUNITY = "CHECK_IMMUNITY_TIME_IN_SECONDS"


@pytest.fixture
async def broker(tmp_path):
    """No check is due until a test moves its clock on."""
    async with lone_broker(tmp_path / "broker", transaction_timeout=300, **OPTIONS) as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


@pytest.fixture
def answered(monkeypatch):
    """The checks that have ended. One that overlaps the one before is not passed on to the producer."""
    check_and_answer = back_check._Checks._check_and_answer
    answered = []

    async def note_the_end(self, info):
        await check_and_answer(self, info)
        answered.append(info)

    monkeypatch.setattr(back_check._Checks, "_check_and_answer", note_the_end)
    return answered


def set_clock(broker, lead_s):
    lead_clock(broker._broker.service, lead_s)


async def begin(remote, body, properties=()):
    """Return the half message's position."""
    answer = await remote.send("t", body, {"TRAN_MSG": "true", "PGROUP": "shop", **dict(properties)})
    assert answer.code == ResponseCode.SUCCESS, answer.remark
    return int(answer.fields["msgId"][16:], 16)


async def end(remote, position, outcome):
    return await remote.call(RequestCode.END_TRANSACTION, {"commitOrRollback": outcome, "commitLogOffset": position})


async def answer_check(remote, outcome):
    """Answer the next check, and return the body that it asked about."""
    check = (await until(lambda: remote.told)).pop(0)
    await remote.call(
        RequestCode.END_TRANSACTION, {**check.fields, "fromTransactionCheck": "true", "commitOrRollback": outcome}
    )
    return records(check.body)[0].body


async def until_open(client, wanted):
    """Wait until the open transactions have had these numbers of checks."""

    async def is_so():
        return [info.checks for info in await client.admin.transactions()] == wanted

    await until(is_so)


async def test_a_transaction_is_not_checked_until_its_immunity_ends(broker, client, remote):
    await begin(remote, b"immune", {IMMUNITY: 1000})
    await begin(remote, b"for ever", {IMMUNITY: 2**63 - 1})
    await begin(remote, b"plain")
    set_clock(broker, 400)
    assert await answer_check(remote, COMMIT) == b"plain"
    await until_open(client, [0, 0])
    assert remote.told == []
    set_clock(broker, 1001)
    assert await answer_check(remote, COMMIT) == b"immune"
    await until_open(client, [0])
    _, immune = await remote.take("g", "t")
    assert immune.properties[IMMUNITY] == "1000"


@pytest.mark.parametrize("seconds", [-1, 0, 1])
async def test_a_short_immunity_leaves_the_brokers_timeout(broker, client, remote, seconds):
    await begin(remote, b"plain")
    await begin(remote, b"short", {IMMUNITY: seconds})
    transactions = broker._broker.service.machine.transactions
    plain, short = transactions.open_from(0)
    assert short.next_check_ms >= plain.next_check_ms
    set_clock(broker, 301)
    assert {await answer_check(remote, COMMIT) for _ in range(2)} == {b"plain", b"short"}


async def test_each_check_says_which_one_it_is(broker, client, remote, answered):
    await begin(remote, b"")
    for number in (1, 2):
        set_clock(broker, 301 * number)
        (check,) = await until(lambda: remote.told)
        assert records(check.body)[0].properties["TRANSACTION_CHECK_TIMES"] == str(number)
        await answer_check(remote, UNKNOWN)
        await until_open(client, [number])
        await until(lambda: answered)
        answered.clear()


async def test_a_message_that_was_rolled_back_can_begin_another_transaction(client, remote):
    await end(remote, await begin(remote, b"order", {"UNIQ_KEY": "AB"}), ROLLBACK)
    await end(remote, await begin(remote, b"order", {"UNIQ_KEY": "AB"}), COMMIT)
    assert await read_bodies(client, "t") == [b"order"]


async def test_a_check_that_finds_nothing_does_not_discard_work_that_then_commits(broker, client, remote):
    position = await begin(remote, b"slow")
    set_clock(broker, 301)
    await answer_check(remote, ROLLBACK)
    await until_open(client, [1])
    assert (await end(remote, position, COMMIT)).code == ResponseCode.SUCCESS
    assert await read_bodies(client, "t") == [b"slow"]


async def test_a_check_rolls_back_at_once_when_the_local_work_has_ended(broker, client, remote):
    assert (await end(remote, await begin(remote, b""), UNKNOWN)).code == ResponseCode.SUCCESS
    await until_open(client, [0])
    set_clock(broker, 301)
    await answer_check(remote, ROLLBACK)
    await until_open(client, [])
    assert await read_bodies(client, "t") == []


async def test_a_transaction_that_never_ends_is_rolled_back_by_a_second_check(broker, client, remote, answered):
    await begin(remote, b"")
    set_clock(broker, 301)
    await answer_check(remote, ROLLBACK)
    await until_open(client, [1])
    await until(lambda: answered)
    set_clock(broker, 301 + 601)
    await answer_check(remote, ROLLBACK)
    await until_open(client, [])
    assert await read_bodies(client, "t") == []


async def test_a_commit_that_is_not_marked_one_way_outlives_its_connection(broker, client, monkeypatch):
    """The Go client sends it so."""
    hung_up = trio.Event()

    async def slow_message_id(upstream, position, message_id=NativeClient.message_id):
        await hung_up.wait()
        return await message_id(upstream, position)

    monkeypatch.setattr(NativeClient, "message_id", slow_message_id)
    async with remote_at(address_of(broker)) as remote:
        await remote.join("a", "g", "t")
        position = await begin(remote, b"committed")
        await remote.start(RequestCode.END_TRANSACTION, {"commitOrRollback": COMMIT, "commitLogOffset": position})

    async def has_left():
        return not any(feed.members for feed in (await client.admin.group("g")).feeds)

    await until(has_left)
    hung_up.set()
    assert await until(lambda: read_bodies(client, "t")) == [b"committed"]


async def test_the_first_decision_stands_and_the_broker_logs_the_second(client, remote, caplog):
    position = await begin(remote, b"")
    await end(remote, position, ROLLBACK)
    assert (await end(remote, position, COMMIT)).code == ResponseCode.SYSTEM_ERROR
    assert "already rolled back" in caplog.text
    assert await read_bodies(client, "t") == []
