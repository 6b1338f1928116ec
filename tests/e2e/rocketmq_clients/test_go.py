"""Apache's Go client."""

import json
import os
import subprocess

import trio
from e2e.rocketmq_clients.programs import go_program, output_of
from support import lone_broker, read_bodies, until

from tests.gateway.rocketmq.conftest import OPTIONS
from tests.gateway.rocketmq.remoting import address_of, remote_at
from tests.gateway.rocketmq.test_backpressure import fill_the_disk

SENT = ["sync", "squeeze me " * 1000, "batch 1", "batch 2", "delayed", "one-way", "async"]
KEYS = ["o-1", "顾客-7"]


def run_program(name_servers, home, *arguments):
    """Return the values that it prints."""
    return list(map(json.loads, output_of([go_program(), name_servers, *arguments], home)))


def expect_consumed(target, home, topic, bodies):
    consumed = run_program(target.name_servers, home, topic, str(len(bodies)))
    assert sorted(consumed) == [[body, "paid", KEYS, "eu"] for body in sorted(bodies)]


def test_it_sends_and_consumes(target, tmp_path):
    expect_consumed(target, tmp_path, "go", SENT)


def test_messages_cross_both_ways_with_the_native_client(target, native, tmp_path):
    native.send("crossing", "native", tag="paid", keys=KEYS, properties={"region": "eu"})
    expect_consumed(target, tmp_path, "crossing", [*SENT, "native"])
    with native.subscribe("crossing", tags="paid", idle=0) as messages:
        found = sorted((each.body.decode(), list(each.keys), dict(each.properties)) for each in messages)
    assert found == [(body, KEYS, {"region": "eu"}) for body in sorted([*SENT, "native"])]


async def test_no_message_is_lost_when_send_backs_are_refused(tmp_path):
    bodies = [str(number) for number in range(10)]
    async with lone_broker(tmp_path / "broker", **OPTIONS) as broker:
        await broker.client.admin.create_topic("t", 1)
        await broker.client.send_batch("t", bodies)
        await fill_the_disk(broker)
        async with remote_at(address_of(broker)) as earlier:  # it uses up the group's allowance, and commits nothing
            await earlier.join("earlier", "t", "t")
            for record in await earlier.take("t", "t"):
                await earlier.send_back("t", record, -1)
        handled = await trio.to_thread.run_sync(run_program, address_of(broker), tmp_path, "t", "fail-at-first")
    assert sorted(handled) == bodies


async def test_a_commit_counts_though_the_program_ends_at_once(tmp_path):
    async with lone_broker(tmp_path / "broker", **OPTIONS) as broker:
        await broker.client.admin.create_topic("t", 1)
        await trio.to_thread.run_sync(run_program, address_of(broker), tmp_path, "t", "commit-and-end")
        assert await until(lambda: read_bodies(broker.client, "t")) == [b"committed"]


async def test_the_admin_does_not_report_a_refusal_as_done(tmp_path):
    async with lone_broker(tmp_path / "broker", **OPTIONS) as broker:
        await broker.client.admin.create_topic("t", 1)
        outcomes = await trio.to_thread.run_sync(run_program, address_of(broker), tmp_path, "t", "administer")
        assert outcomes == [{"created": True, "created read-only": False, "deleted": False}]


def test_its_producer_goes_on_through_the_standby_when_the_leader_is_killed(target, native, tmp_path):
    native.admin.create_topic("standby")
    command = [go_program(), target.name_servers, "standby", "send-on-cue"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HOME": str(tmp_path)}, **pipes) as program:
        print("before", file=program.stdin, flush=True)
        assert program.stdout.readline() == "sent\n"
        target.group.kill(native.admin.status()[0].leader)
        native.send("standby", "a new leader stands")
        assert program.communicate("after\n", timeout=90)[0] == "sent\n"
    assert native.admin.topic("standby").messages == 41
