"""A reader without a group says how many messages retention took before it could read them."""

import logging
import subprocess
import sys

import pytest
import trio
from support import PATIENCE_S, lone_broker, read_all, take, until

from mqcluster.testing.hooks import lead_clock
from tests.cluster.retention.cutting import quick_cuts, service_of  # noqa: F401

HOUR_S = 3600


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker", retention=HOUR_S) as broker:
        await broker.client.admin.create_topic("orders", 1)
        yield broker


async def expire_everything(broker):
    async def is_empty():
        return not await read_all(broker.client, "orders")

    lead_clock(service_of(broker), 2 * HOUR_S)
    await until(is_empty)


def warnings_in(caplog):
    records = [record for record in caplog.records if record.name == "mqcluster.client"]
    return [record.getMessage() for record in records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("tags", [None, "wanted"])
async def test_an_overtaken_reader_warns_once_with_the_count(broker, client, caplog, tags):
    async with client.subscribe("orders", tags=tags) as reader:
        await client.send_batch("orders", [b"gone"] * 5)
        await expire_everything(broker)
        for offset in (5, 6):
            await client.send("orders", b"kept", tag="wanted")
            assert (await take(reader, 1))[0].offset == offset
    (warning,) = warnings_in(caplog)
    assert "missed 5 of the messages of 'orders'" in warning


async def test_starting_after_a_deletion_and_filtering_miss_nothing(broker, client, caplog):
    await client.send_batch("orders", [b"gone"] * 5)
    await expire_everything(broker)
    for tag in "abab":
        await client.send("orders", b"kept", tag=tag)
    assert len(await read_all(client, "orders")) == 4
    assert len(await read_all(client, "orders", tags="b")) == 2
    assert not warnings_in(caplog)


async def test_consume_shows_the_warning(broker, client, tmp_path):
    started = tmp_path / "started"
    go_on = tmp_path / "go-on"
    script = f"touch '{started}'; until [ -e '{go_on}' ]; do sleep 0.05; done"
    options = ["--servers", broker.address, "--count", "2", "--exec", script]
    results = []

    async def consume():
        command = [sys.executable, "-m", "mqcluster", "consume", "orders", *options]
        results.append(await trio.run_process(command, stdin=subprocess.DEVNULL, capture_stderr=True))

    await client.send("orders", b"read")
    with trio.fail_after(2 * PATIENCE_S):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(consume)
            try:
                await until(started.exists)
                await client.send_batch("orders", [b"gone"] * 5)
                await expire_everything(broker)
                await client.send("orders", b"kept")
            finally:
                go_on.touch()
    assert b"missed 5 of the messages of 'orders'" in results[0].stderr
