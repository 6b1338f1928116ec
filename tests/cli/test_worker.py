"""`mqcluster worker`."""

import os
import select
import signal
import subprocess
import sys

import pytest
from support import PATIENCE_S

HANDLERS = """
import asyncio, ctypes, os, subprocess, time, trio

def plain(message, client=None):
    client.send("out", message.body, properties={"pid": str(os.getpid())})

async def on_asyncio(message, client):
    await asyncio.sleep(0)
    await client.send("out", message.body)

async def on_trio(message, client):
    await trio.sleep(0)
    await client.send("out", message.body)

def slow(message):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(float(message.body))

async def slow_async(message):
    os.write(1, b"started\\n")
    await (trio if message.tag == "trio" else asyncio).sleep(float(message.body))

def starting_programs(message):
    subprocess.run("trap '' TERM; sleep 60 &", shell=True)
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(int(message.body))  # which holds the interpreter lock

def deadly(message):
    if message.body == b"poison":
        os._exit(1)

def holding_a_pipe(message):
    subprocess.Popen("sleep 60 > pipe", shell=True)
    slow(message)

def too_many(message, client, more):
    pass
"""

HOOKS = """
import contextlib, sys

@contextlib.contextmanager
def around_process():
    print("process", "shop" in sys.modules, flush=True)
    yield
    print("process ends", flush=True)

@contextlib.contextmanager
def around_message(message):
    print("message", message.attempt, flush=True)
    if message.attempt == 1:
        raise ConnectionError
    yield
    print("message ends", flush=True)

class awaited:
    @contextlib.asynccontextmanager
    async def around_async_message(message):
        print("awaited", flush=True)
        yield

class failing:
    def around_process():
        raise KeyError("no settings")
"""


@pytest.fixture
def worker(tmp_path, mqcluster_broker):
    (tmp_path / "shop.py").write_text(HANDLERS)
    (tmp_path / "broken.py").write_text("import no_such_library")
    (tmp_path / "hooks.py").write_text(HOOKS)
    started = []

    def start(handler, *options):
        command = [sys.executable, "-P", "-m", "mqcluster", "worker", handler, "--topic", "t", "--group", "g", *options]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process, status=0):
    errors = process.communicate(timeout=PATIENCE_S)[1]
    assert process.returncode == status, errors
    return errors


@pytest.mark.parametrize("handler", ["plain", "on_asyncio", "on_trio --trio"])
def test_each_kind_of_handler_gets_every_message_and_a_client(worker, mqcluster_broker, handler):
    client = mqcluster_broker.client
    client.send_batch("t", [b"1", b"2", b"3"])
    assert finish(worker(*f"shop:{handler}".split(), "--idle", "100ms", "--concurrency", "2")) == ""
    assert (client.admin.topic("out").messages, client.admin.group("g").lag) == (3, 0)


@pytest.mark.parametrize(("handler", "inner"), [("plain", []), ("on_asyncio", ["awaited"])])
def test_hooks_run_around_the_process_and_each_message(worker, mqcluster_broker, handler, inner):
    mqcluster_broker.client.admin.update_group("g", retry_delays=[0])
    mqcluster_broker.client.send("t", "1")
    process = worker(f"shop:{handler}", "--hooks", "hooks", "--hooks", "hooks:awaited")
    expected = ["process False", "message 1", "message 2", *inner, "message ends"]
    assert [process.stdout.readline().strip() for _ in expected] == expected
    process.terminate()
    assert process.stdout.read() == "process ends\n"
    assert "ConnectionError" in finish(process)
    assert mqcluster_broker.client.admin.topic("out").messages == 1


def test_sigterm_lets_every_process_finish_what_it_has_begun(worker, mqcluster_broker):
    client, process = mqcluster_broker.client, worker("shop:slow", "--processes", "2")
    client.admin.create_topic("t", 2)
    client.admin.update_group("g", topic="t", tags="*")
    while len(client.admin.group("g").feeds[0].members) < 2:
        assert process.poll() is None
    for queue in range(2):
        client.send_batch("t", ["1", "1"], queue=queue)
    pids = {int(process.stdout.readline()) for _ in range(2)}
    assert len(pids) == 2
    os.kill(pids.pop(), signal.SIGTERM)  # systemd signals the children too
    process.terminate()
    log = finish(process).splitlines()
    assert sorted("waiting for the handler of" in line for line in log) == [False, True, True]
    assert client.admin.group("g").lag == 2


@pytest.mark.parametrize("handler", ["slow", "slow_async", "slow_async --trio"])
def test_a_drain_timeout_cuts_handlers_short_and_says_which(worker, mqcluster_broker, handler):
    client = mqcluster_broker.client
    running, waiting = client.send_batch("t", ["60", "60"], tag="trio" if "trio" in handler else None, queue=0)
    process = worker(*f"shop:{handler}".split(), "--drain-timeout", "100ms")
    process.stdout.readline()
    process.terminate()
    log = finish(process)
    assert f"waiting for the handler of {running.id}" in log
    assert f"cutting short the handler of {running.id}" in log
    assert waiting.id not in log
    assert client.admin.group("g").lag == 2


def test_a_second_sigterm_cuts_handlers_short_and_says_so(worker, mqcluster_broker):
    receipt = mqcluster_broker.client.send("t", "60")
    process = worker("shop:slow")
    pid = int(process.stdout.readline())
    process.terminate()
    assert any(f"waiting for the handler of {receipt.id}" in line for line in process.stderr)
    process.terminate()
    assert f"told to stop at once; killing worker process {pid}" in finish(process)
    assert mqcluster_broker.client.admin.group("g").lag == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(worker, mqcluster_broker, number):
    mqcluster_broker.client.send("t", "0" if number == signal.SIGTERM else "60")
    process = worker("shop:starting_programs")
    process.stdout.readline()
    os.kill(process.pid, number)
    finish(process, -number if number == signal.SIGKILL else 0)  # which waits for all who hold its stdout


def test_what_a_process_started_ends_with_it(worker, mqcluster_broker, tmp_path):
    mqcluster_broker.client.send("t", "60")
    os.mkfifo(tmp_path / "pipe")
    process = worker("shop:holding_a_pipe")
    with open(tmp_path / "pipe", "rb") as pipe:
        os.kill(int(process.stdout.readline()), signal.SIGKILL)
        assert select.select([pipe], [], [], PATIENCE_S)[0] and pipe.read() == b""
    assert process.poll() is None


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("shop", 2, "MODULE:FUNCTION"),
        ("nowhere:handle", 2, "there is no module 'nowhere'"),
        ("shop:absent", 2, "has no function 'absent'"),
        ("shop:too_many", 2, "a message and a client"),
        ("broken:handle", 1, "No module named 'no_such_library'"),
        ("shop:plain --hooks shop", 2, "shop has no hooks"),
        ("shop:plain --hooks hooks:failing", 1, "no settings"),
        ("shop:plain --where (", 2, "filter"),
    ],
)
def test_a_mistake_is_explained_once(worker, arguments, status, complaint):
    errors = finish(worker(*arguments.split(), "--processes", "1" if "--where" in arguments else "3"), status)
    assert errors.count("Error: ") == 1 + (status == 1) and complaint in errors
