"""Apache's Go client."""

import json
import os
import subprocess

from rocketmq_clients.programs import go_program

SENT = ["sync", "squeeze me " * 1000, "batch 1", "batch 2", "delayed", "one-way", "async"]
KEYS = ["o-1", "顾客-7"]


def expect_consumed(target, home, topic, bodies):
    command = [go_program(), target.name_servers, topic, str(len(bodies))]
    done = subprocess.run(
        command, env=os.environ | {"HOME": str(home)}, capture_output=True, text=True, timeout=90, check=False
    )
    assert done.returncode == 0, done.stderr
    assert sorted(map(json.loads, done.stdout.splitlines())) == [[body, "paid", KEYS, "eu"] for body in sorted(bodies)]


def test_it_sends_and_consumes(target, tmp_path):
    expect_consumed(target, tmp_path, "go", SENT)


def test_messages_cross_both_ways_with_the_native_client(target, native, tmp_path):
    native.send("crossing", "native", tag="paid", keys=KEYS, properties={"region": "eu"})
    expect_consumed(target, tmp_path, "crossing", [*SENT, "native"])
    with native.subscribe("crossing", tags="paid", idle=0) as messages:
        found = sorted((each.body.decode(), list(each.keys), dict(each.properties)) for each in messages)
    assert found == [(body, KEYS, {"region": "eu"}) for body in sorted([*SENT, "native"])]
