"""The leader asks the producer group about transactions that have no decision."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
import trio
from support import embedded_group, find_leader, lone_broker, read_all, read_bodies, until

import mqcluster
from mqcluster import Decision
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.transactions import DecideTransactions, Verdict
from mqcluster.protocol.util.tasks import background

QUICK = {"transaction_timeout": 0, "transaction_check_interval": 0.05, "transaction_check_max": 3}
# Whatever a test sees happen with these has not waited for the interval.
ONCE = {"transaction_timeout": 0, "transaction_check_interval": 3600}


@pytest.fixture
def start(tmp_path):
    @asynccontextmanager
    async def start(**options):
        async with lone_broker(tmp_path / "broker", **options) as broker, background() as nursery:
            yield broker.client, nursery, broker.address

    return start


async def leave_open(client, *bodies, group="g"):
    """Begin transactions together, so that they share a row."""

    async def begin(body):
        async with client.transaction("t", body, producer_group=group, queue=0) as txn:
            txn.defer()
        ids[body] = txn.id

    ids = {}
    # A client does not gather sends while it looks a topic up, or if it has been sending alone.
    async with client.transaction("t", b"", producer_group="nobody") as warming:
        await warming.rollback()
    await client.send_batch("other", [b"", b""])
    async with trio.open_nursery() as nursery:
        for body in bodies:
            nursery.start_soon(begin, body)
    return ids


async def listed(client):
    return {info.message.body: (info.state, info.checks) for info in await client.admin.transactions()}


async def until_listed(client, expected):
    async def matches():
        return await listed(client) == expected

    await until(matches)


async def test_the_answer_decides_and_only_the_undecided_of_that_group_are_asked(start):
    asked = []

    async def check(message):
        asked.append((message.id, message.topic))
        return Decision.COMMIT if message.body.startswith(b"yes") else Decision.ROLLBACK

    async with start(**QUICK) as (client, nursery, _):
        large = b"yes".ljust(MAX_BODY_BYTES)
        ids = await leave_open(client, b"yes", b"no", b"decided", large)
        await leave_open(client, b"foreign", group="g2")
        await client.admin.rollback_transaction(ids.pop(b"decided"))
        nursery.start_soon(client.answer_checks, "g", check)
        await until_listed(client, {b"foreign": ("undecided", 0)})
        await trio.sleep(0.15)
        assert sorted(asked) == sorted((txn_id, "t") for txn_id in ids.values())
        assert {m.id: m.body for m in await read_all(client, "t")} == {ids[b"yes"]: b"yes", ids[large]: large}


async def test_checks_keep_their_times_until_it_is_parked_and_again_once_resumed(start):
    times = []

    def check(message):
        times.append(time.monotonic())
        return Decision.UNKNOWN

    async with start(**{**QUICK, "transaction_timeout": 0.3, "transaction_check_interval": 0.1}) as (client, tasks, _):
        tasks.start_soon(client.answer_checks, "g", check)
        await client.admin.create_topic("t")
        began = time.monotonic()
        ids = await leave_open(client, b"m")
        await until_listed(client, {b"m": ("parked", 3)})
        await trio.sleep(0.2)
        first, second, third = times
        assert first - began >= 0.3
        assert min(second - first, third - second) >= 0.1
        await client.admin.resume_transaction(ids[b"m"])
        await until_listed(client, {b"m": ("parked", 3)})
        assert len(times) == 6
        assert await read_all(client, "t") == []
        await client.admin.commit_transaction(ids[b"m"])
        assert await read_bodies(client, "t") == [b"m"]


async def test_nothing_is_counted_without_a_producer_and_the_overdue_go_out_when_one_comes(start):
    async with start(**ONCE, transaction_check_max=1) as (client, nursery, _):
        await leave_open(client, *[b"%d" % number for number in range(600)])
        await trio.sleep(0.2)
        assert Counter((await listed(client)).values()) == {("undecided", 0): 600}
        nursery.start_soon(client.answer_checks, "g", lambda message: Decision.COMMIT)
        await until_listed(client, {})
        assert sorted(map(int, await read_bodies(client, "t"))) == list(range(600))


async def test_a_checker_that_fails_or_answers_nonsense_has_said_unknown(start, caplog):
    answers = {b"true": True, b"none": None, b"number": Decision.COMMIT.value}
    async with start(**ONCE) as (client, nursery, _):
        await leave_open(client, b"raises", *answers)
        nursery.start_soon(client.answer_checks, "g", lambda message: answers[message.body])
        await until_listed(client, dict.fromkeys([b"raises", *answers], ("undecided", 1)))
    assert "must return an mqcluster.Decision, not True" in caplog.text


async def test_the_client_that_holds_a_transaction_open_answers_unknown(start):
    async with start(**QUICK) as (client, nursery, _):
        nursery.start_soon(client.answer_checks, "g", lambda message: Decision.ROLLBACK)
        async with client.transaction("t", b"slow", producer_group="g"):

            async def no_longer_undecided():
                return (await listed(client)).get(b"slow", "gone")[0] != "undecided"

            await until(no_longer_undecided)
            assert await listed(client) == {b"slow": ("parked", 3)}
        assert await read_bodies(client, "t") == [b"slow"]


@pytest.mark.parametrize("checked_first", [True, False])
async def test_the_manuals_checker_never_rolls_back_work_that_commits(start, tmp_path, checked_first):
    manual, example = (Path(__file__).parents[3] / "docs/reference/transactions.md").read_text(), {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "def check" in code), example)
    example["DATABASE"] = tmp_path / "shop.db"
    example["create_tables"]()
    async with start(**ONCE) as (client, nursery, address), mqcluster.connect(address) as other:
        async with other.transaction("t", b"o-1", producer_group="g") as txn:
            txn.defer()
            if not checked_first:
                example["save_order"](txn.id, "o-1")
            nursery.start_soon(client.answer_checks, "g", example["check"])
            await until_listed(client, {})
            if checked_first:
                with pytest.raises(sqlite3.IntegrityError):
                    example["save_order"](txn.id, "o-1")
        with closing(sqlite3.connect(example["DATABASE"])) as db:
            orders = [name.encode() for (name,) in db.execute("SELECT name FROM orders")]
        assert await read_bodies(client, "t") == orders == ([] if checked_first else [b"o-1"])


async def test_resuming_one_does_not_hasten_the_checks_of_those_sent_with_it(start):
    async with start(**ONCE, transaction_check_max=2) as (client, nursery, address):
        ids = await leave_open(client, b"a", b"b")
        positions = {body: int(txn_id[8:], 16) for body, txn_id in ids.items()}
        assert abs(positions[b"a"] - positions[b"b"]) == 1
        async with connect_to(address, load_credentials()) as (connection, _):
            for body, seen in ((b"a", 0), (b"a", 1), (b"b", 0)):
                await connection.ask(DecideTransactions((Verdict(positions[body], Decision.UNKNOWN.value, seen),)))
        await client.admin.resume_transaction(ids[b"a"])
        nursery.start_soon(client.answer_checks, "g", lambda message: Decision.COMMIT)
        await until(lambda: read_all(client, "t"))
        assert await listed(client) == {b"b": ("undecided", 1)}


async def test_a_slow_check_holds_up_no_other(start, monkeypatch):
    monkeypatch.setattr("mqcluster.client.producer.back_check._CHECK_TIMEOUT_S", 3600)

    async def check(message):
        if message.body == b"stuck":
            await trio.sleep_forever()
        return Decision.COMMIT

    async with start(**ONCE) as (client, nursery, _):
        await leave_open(client, b"stuck", b"with it")
        nursery.start_soon(client.answer_checks, "g", check)
        await until_listed(client, {b"stuck": ("undecided", 0)})
        await leave_open(client, b"after it")
        await until_listed(client, {b"stuck": ("undecided", 0)})


@pytest.mark.parametrize("leaving", ["cancelled", "disconnected"])
async def test_what_a_departing_producer_was_asked_goes_to_another_at_once(start, leaving):
    asked = trio.Event()

    async def hang(message):
        asked.set()
        await trio.sleep_forever()

    async with start(**ONCE) as (client, nursery, address), mqcluster.connect(address) as first:
        await leave_open(client, b"m")
        async with background() as checking:
            checking.start_soon(first.answer_checks, "g", hang)
            await until(asked.is_set)
            nursery.start_soon(client.answer_checks, "g", lambda message: Decision.COMMIT)
            await trio.sleep(0.1)
            assert await listed(client) == {b"m": ("undecided", 0)}
            if leaving == "disconnected":
                first._cluster.groups["default"].leader.connection.close("the test cut it")
                await until_listed(client, {})
        await until_listed(client, {})


async def test_counts_and_parking_survive_a_failover(tmp_path):
    asked = Counter()

    async def check(message):
        asked[message.body] += 1
        if message.body == b"counted" and asked[b"counted"] > 2:
            await trio.sleep_forever()
        return Decision.UNKNOWN

    async with (
        embedded_group(tmp_path / "group", **QUICK) as group,
        mqcluster.connect(group.addresses) as client,
        background() as nursery,
    ):
        await leave_open(client, b"parked")
        await leave_open(client, b"counted")
        async with background() as checking:
            checking.start_soon(client.answer_checks, "g", check)
            await until_listed(client, before := {b"parked": ("parked", 3), b"counted": ("undecided", 2)})
        await group.stop(await find_leader(client), abruptly=True)
        assert await listed(client) == before
        asked.clear()
        nursery.start_soon(client.answer_checks, "g", check)
        await until_listed(client, dict.fromkeys(before, ("parked", 3)))
        assert asked == {b"counted": 1}


async def test_a_producer_is_still_asked_after_the_lead_has_gone_and_come_back(tmp_path):
    async with (
        embedded_group(tmp_path / "group", **ONCE) as group,
        mqcluster.connect(group.addresses) as client,
        background() as nursery,
    ):
        nursery.start_soon(client.answer_checks, "g", lambda message: Decision.COMMIT)
        first = await find_leader(client)
        for _ in range(2):
            await client.admin.transfer(next(address for address in group.addresses if address != first))
            await client.admin.transfer(first)
        for number in range(4):
            await leave_open(client, b"%d" % number)
            await until_listed(client, {})
