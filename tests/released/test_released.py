"""What a released version stored opens whole. README.md says what the data holds."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
from support import PATIENCE_S, find_leader, read_all, read_bodies, until, until_all_follow

import mqcluster
from tests.gateway.rocketmq.remoting import remote_at
from tests.released import internals
from tests.released.contents import describe
from tests.released.opening import HERE, gateway_of, running_brokers, unpack

EXPECTED = json.loads((HERE / "expected.json").read_text())
ADDRESSES = EXPECTED["addresses"]
IDS = EXPECTED["ids"]  # by the message's body

COMMANDS = {*range(1, 21), *range(30, 36), 40, 41, *range(60, 66)}
TABLES = set(b"\0mtnzqepkxbijPsordcAgfFTwaylLhHOuUIS")
GET_OFFSET = 14  # of RocketMQ's protocol
HOUR_S = 3600
YEAR_S = 365 * 24 * HOUR_S


def run_command(*arguments):
    command = [sys.executable, "-m", "mqcluster", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "released"
    unpack("data.tar.xz", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def clock(clock):
    """It starts just after the brokers were killed, so nothing has fallen due or expired."""
    clock.set_wall(EXPECTED["ended_at"] + 1)
    return clock


@pytest.fixture(params=["directories", "backup"])
def data_dirs(request, data):
    """Each broker's data directory, by its address: the group of three, or the group of one that is restored."""
    if request.param == "directories":
        return {address: data / f"broker-{number}" for number, address in enumerate(ADDRESSES, 1)}
    run_command("restore", data / "group.backup", "--data-dir", data / "restored", "--listen", ADDRESSES[0])
    return {ADDRESSES[0]: data / "restored"}


async def until_holds(client, topic, count):
    async def holds():
        return (await client.admin.topic(topic)).messages >= count

    await until(holds)


async def consume(client, topic, group, **options):
    """Return the body and the attempt of each message that a group is owed now."""
    messages = await read_all(client, topic, group=group, **options)
    return sorted((message.body, message.attempt) for message in messages)


def test_the_data_has_every_command_and_every_table(data):
    assert len(COMMANDS) == 34
    assert internals.commands_after_checkpoint(data / "broker-1") == COMMANDS
    assert set() < internals.commands_after_checkpoint(data / "broker-2") < COMMANDS
    assert internals.commands_after_checkpoint(data / "broker-3") == set()
    assert {key[0] for key in internals.checkpointed_rows(data / "broker-3")} == TABLES
    assert not (data / "broker-2" / "0000000000000000.log").exists()  # retention has cut it


@pytest.mark.parametrize("name", ["broker-1", "broker-2"])
def test_replaying_the_log_gives_the_rows_that_the_release_reached(data, name):
    reached = internals.checkpointed_rows(data / "broker-3")
    assert internals.checkpointed_rows(data / name) != reached
    internals.replay(data / name)
    assert internals.checkpointed_rows(data / name) == reached


@pytest.mark.parametrize("name", ["broker-1", "broker-2", "broker-3"])
def test_verify_finds_no_damage(data, name):
    assert not json.loads(run_command("verify", data / name, "--json"))["damaged"]


async def test_every_broker_serves_all_that_was_stored(data_dirs, clock):
    async with running_brokers(data_dirs) as client:
        await until_all_follow(client)
        for address in data_dirs:
            await client.admin.transfer(address)
            assert await describe(client, IDS.values(), EXPECTED["keys"]) == EXPECTED["contents"]
        # A broker that distrusted its data would have copied a peer's, and served the same.
        assert [report.repairs for report in await client.admin.scrub()] == [0] * len(data_dirs)


async def test_producers_and_consumers_go_on_where_they_stopped(data_dirs, clock):
    async with running_brokers(data_dirs) as client:
        repeated = await client.send("orders", "only once", queue=1, dedup_key="invoice-1")
        assert (repeated.duplicate, repeated.id) == (True, IDS["only once"])
        assert await consume(client, "orders", "billing") == [(b"only once", 1), (b"order 3", 1)]
        assert await consume(client, "orders", "picky", tags="refund") == [(b"order 2", 1)]
        assert await consume(client, "orders", "europe", where="region = 'eu'") == [(b"order 1", 1)]
        assert await consume(client, "orders", "caches", broadcast="cache-a") == []
        assert len(await consume(client, "orders", "audit")) == 12
        assert await consume(client, "shrunk", "crashed") == [(b"held by a dead member", 1)]

        new = await client.send("orders", "key forgotten", queue=1, dedup_key="invoice-0")
        assert not new.duplicate
        assert new.id not in IDS.values()
        assert new.offset == EXPECTED["contents"]["topics"]["orders"]["end_offsets"][1]

        assert await client.admin.redrive("workers") == 2
        assert await consume(client, "jobs", "workers") == [(b"dead", 1), (b"moved letter", 1), (b"redriven", 1)]


async def test_transactions_can_be_decided_and_decisions_stand(data_dirs, clock):
    async with running_brokers(data_dirs) as client:
        with pytest.raises(mqcluster.Conflict, match="already rolled back"):
            await client.admin.commit_transaction(IDS["rolled back"])
        with pytest.raises(mqcluster.Conflict, match="already committed"):
            await client.admin.rollback_transaction(IDS["committed"])
        await client.cancel(IDS["committed, to cancel"])
        for body in ("moved undecided", "undecided", "parked"):
            await client.admin.commit_transaction(IDS[body])
        clock.set_wall(EXPECTED["ended_at"] + 2 * HOUR_S)
        await until_holds(client, "payments", 5)
        bodies = ["committed", "moved undecided", "undecided", "parked", "committed, delayed"]
        stored = [(message.body.decode(), message.id) for message in await read_all(client, "payments")]
        assert stored == [(body, IDS[body]) for body in bodies]


async def test_rocketmq_consumers_go_on_where_they_stopped(data_dirs, clock):
    async with running_brokers(data_dirs) as client, remote_at(gateway_of(await find_leader(client))) as remote:
        answer = await remote.call(GET_OFFSET, {"consumerGroup": "pullers", "topic": "legacy", "queueId": 0})
        assert answer.fields == {"offset": "5"}
        (record,) = await remote.take("pullers", "legacy", 5)
        assert record.body == b"not pulled"
        sent = {"TAGS": "old", "KEYS": "legacy", "UNIQ_KEY": b"not pulled".hex().upper(), "color": "red"}
        assert sent.items() <= record.properties.items()

        retries = await remote.take("pullers", "%RETRY%pullers")
        assert [(retry.body, retry.retries) for retry in retries] == [(b"sent back", 1), (b"pulled, redriven", 0)]
        assert {retry.properties["RETRY_TOPIC"] for retry in retries} == {"legacy"}
        (record,) = await remote.take("pullers", "reborn", 1)  # its offsets go on from the deleted topic's
        assert record.body == b"of the new topic"


async def test_years_later_all_that_waited_is_released_once_and_in_order(data_dirs, clock):
    async with running_brokers(data_dirs, retention=30 * YEAR_S) as client:
        await client.cancel(IDS["to cancel"])
        await client.cancel(IDS["run, cancelled"])  # a repeat
        clock.set_wall(EXPECTED["ended_at"] + 20 * YEAR_S)

        async def nothing_waits():
            return not any(lane.waiting for lane in await client.admin.schedule_status())

        await until(nothing_waits)
        bodies = ["released by level", "moved timer", "batch 1", "batch 3", "level 2", "run, next", "run, last"]
        timers = await read_all(client, "timers")
        assert [(timer.body.decode(), timer.id) for timer in timers] == [(body, IDS[body]) for body in bodies]
        assert (timers[1].tag, timers[1].keys, timers[1].properties) == ("late", ["timer"], {"n": "1"})
        assert await consume(client, "mail", "mailers") == [(b"retrying", 3)]
        assert await consume(client, "mail", "in-order", ordered=True) == [(b"retrying", 2)]
        assert (await read_bodies(client, "%RETRY%pullers"))[2:] == [b"sent back, waiting"]


async def test_brokers_that_replay_different_parts_of_the_log_have_equal_digests(data, clock, caplog):
    caplog.set_level(logging.DEBUG, "mqcluster.replication")
    data_dirs = {address: data / f"broker-{number}" for number, address in enumerate(ADDRESSES, 1)}
    async with running_brokers(data_dirs, state_check_interval=0.02):
        all_equal = f"the states of {', '.join(ADDRESSES)} are equal"
        await until(lambda: all_equal in caplog.text or "state mismatch" in caplog.text)
    assert "state mismatch" not in caplog.text
