"""SIGTERM lets a running job finish, through every interface."""

import signal
import subprocess
import sys

import pytest
from support import PATIENCE_S

# Its job outlasts the time that a cancellation would give it.
PROGRAM = """
import asyncio, os, signal, sys, time, trio, mqcluster
from mqcluster.client.consumer import options
options.DEFAULT_DRAIN_S = 0.01

def job(message):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)

async def main(api, sleep):
    async def job(message):
        os.kill(os.getpid(), signal.SIGTERM)
        await sleep(0.3)

    async with api.connect() as client:
        await client.consume("t", job, group="g")

match sys.argv[1]:
    case "trio": trio.run(main, mqcluster, trio.sleep)
    case "aio": asyncio.run(main(mqcluster.aio, asyncio.sleep))
    case "blocking": mqcluster.blocking.connect().consume("t", job, group="g", concurrency=2)
"""


@pytest.mark.parametrize("api", ["trio", "aio", "blocking"])
def test_by_default_a_program_waits_as_long_as_the_job_takes(mqcluster_broker, api):
    mqcluster_broker.client.send("t", "")
    done = subprocess.run([sys.executable, "-P", "-c", PROGRAM, api], timeout=PATIENCE_S)
    assert (done.returncode, mqcluster_broker.client.admin.group("g").lag) == (-signal.SIGTERM, 0)


def test_the_command_says_what_it_waits_for_and_what_it_cuts_short(mqcluster_broker):
    receipt = mqcluster_broker.client.send("t", "")
    options = ["--group", "g", "--drain-timeout", "100ms", "--exec", "kill $PPID; sleep 60"]
    command = [sys.executable, "-m", "mqcluster", "consume", "t", *options]
    log = subprocess.run(command, timeout=PATIENCE_S, capture_output=True, text=True).stderr
    assert f"Waiting for 1 command: {receipt.id}" in log and f"{receipt.id} was cut short" in log
    assert mqcluster_broker.client.admin.group("g").lag == 1
