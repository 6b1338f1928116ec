"""macOS and Windows, as far as Linux can stand in for them: tests/platforms takes away what each lacks."""

import os
import subprocess
import sys
from pathlib import Path

from support import PATIENCE_S

from mqcluster.cli.main import main
from mqcluster.protocol.net.address import free_addresses

PLATFORMS = Path(__file__).parents[2] / "platforms"
MACOS = {"PYTHONPATH": str(PLATFORMS / "macos")}
WINDOWS = {"PYTHONPATH": str(PLATFORMS / "windows")}
NOT_ON_WINDOWS = {"access", "demo", "dev", "join", "namesrv", "recover", "restore", "user", "verify", "worker"}


def python(*arguments, env, cwd=None):
    options = {"env": os.environ | env, "cwd": cwd, "timeout": 4 * PATIENCE_S}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0 and "sitecustomize" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def test_dev_runs_on_macos_with_more_clients_than_its_256_files(shell):
    (shell.servers,) = free_addresses(1)
    dev = shell.start("dev", "--brokers", 1, "--port", shell.servers.rpartition(":")[2], env=MACOS)
    program = """
import contextlib, trio, mqcluster
async def main():
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(300):
            client = await stack.enter_async_context(mqcluster.connect())
        print((await client.send("t", bytes(1 << 20))).offset)
trio.run(main)
"""
    assert python("-c", program, env={"MQCLUSTER_SERVERS": shell.servers}) == "0\n"
    dev.terminate()
    shell.finish(dev)


def test_the_fixtures_survive_a_failover_on_macos(tmp_path):
    (tmp_path / "test_shop.py").write_text("""
import resource, sys

def test_group(mqcluster_group):
    assert sys.platform == "darwin" and resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 256
    client = mqcluster_group.client
    client.send("t", bytes(1 << 20), shard_key="k")
    mqcluster_group.kill_leader()
    mqcluster_group.restart()
    assert client.send("t", b"", shard_key="k").offset == 1
""")
    assert "1 passed" in python("-m", "pytest", "-q", "-p", "no:hypothesispytest", env=MACOS, cwd=tmp_path)


def test_a_worker_runs_on_macos(mq, topic, tmp_path):
    (tmp_path / "jobs.py").write_text("import sys\ndef run(message): print(sys.platform, message.body)")
    mq.run("produce", topic, stdin=b"job\n")
    arguments = ["jobs:run", "--topic", topic, "--group", topic[-50:], "--idle", "100ms", "--servers", mq.servers]
    assert python("-m", "mqcluster", "worker", *arguments, env=MACOS, cwd=tmp_path) == "darwin b'job'\n"


def test_each_command_loads_on_windows_or_says_what_it_needs():
    program = """
import mqcluster
from mqcluster.cli.main import main
for name in main.list_commands(None):
    try:
        main.get_command(None, name)
    except mqcluster.Refused as refusal:
        print(name, refusal)
"""
    refusals = dict(line.split(" ", 1) for line in python("-c", program, env=WINDOWS).splitlines())
    assert refusals.keys() == NOT_ON_WINDOWS < set(main.list_commands(None))
    assert all("needs Linux or macOS" in text for text in refusals.values())


def test_the_clients_commands_work_on_windows(mq, topic, tmp_path):
    assert "`mqcluster dev` needs Linux or macOS" in mq.fail("dev", env=WINDOWS)
    produce = mq.start("produce", topic, "--shard-key", "k", "--json", env=WINDOWS)
    produce.stdin.write(b"one\r\n")
    produce.stdin.flush()
    assert b'"offset": 0' in produce.stdout.readline()  # while its input is still open
    mq.finish(produce, stdin=b"two\r\n")
    (tmp_path / "lines").write_text("three\n")
    mq.run("produce", topic, "--shard-key", "k", "--file", tmp_path / "lines", env=WINDOWS)
    assert mq.run("consume", topic, "--group", topic[-50:], "--count", 3, env=WINDOWS)[0] == b"one\ntwo\nthree\n"
    assert mq.run("consume", topic, "--count", 1, "--exec", "cat", env=WINDOWS)[0] == b"one"
    mq.run("backup", tmp_path / "backup", env=WINDOWS)


def test_the_library_works_on_windows_and_says_that_a_broker_does_not(mq, topic):
    program = f"""
import asyncio, mqcluster
from mqcluster import aio, blocking

async def send():
    async with aio.connect() as client:
        async with client.producer() as producer:
            await producer.put_many({topic!r}, ["hello"], shard_keys=["k"])
        async with client.subscribe({topic!r}) as messages:
            assert (await messages.receive_batch()).bodies == [b"hello"]

asyncio.run(send())
with blocking.connect() as client:
    client.consume({topic!r}, lambda message: print(message.body), group="on-windows", idle=0.1)
try:
    blocking.embed("data")
except mqcluster.Refused as refusal:
    print(refusal)
"""
    printed = python("-c", program, env=WINDOWS | {"MQCLUSTER_SERVERS": mq.servers})
    assert printed.startswith("b'hello'\na broker needs Linux or macOS")
