"""`mqcluster worker`."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest
from support import PATIENCE_S

from mqcluster.client.json_forms import message_json

HANDLERS = """
import asyncio, ctypes, json, os, signal, subprocess, sys, time, trio
from mqcluster.client.json_forms import message_json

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
    subprocess.Popen("sleep 60 & sleep 60", shell=True, start_new_session=sys.platform == "linux")
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(int(message.body))  # which holds the interpreter lock

def deadly(message):
    if message.body == b"poison":
        os._exit(1)

def holding_a_pipe(message):
    subprocess.Popen("sleep 60 > pipe", shell=True)
    slow(message)

class Unprintable(Exception):
    def __str__(self):
        return self.missing

def mishaps(message):
    '''The others wait for the culprit's first run, so that they are its neighbours.'''
    os.write(1, b"%s %d\\n" % (message.body, message.attempt))
    match message.body:
        case b"exit": wait_for("other-1", "other-2"); os._exit(113)
        case b"segfault": wait_for("other-1", "other-2"); signal.raise_signal(signal.SIGSEGV)
        case b"overrun": wait_for("other-1", "other-2"); ctypes.PyDLL(None).sleep(60)
        case b"SystemExit": sys.exit(0)
        case b"KeyboardInterrupt": raise KeyboardInterrupt
        case b"CancelledError": raise asyncio.CancelledError
        case b"Unprintable": raise Unprintable
        case b"reject": message.reject("no such customer"); raise ValueError
        case b"retry": message.retry("rate limited", delay=0 if message.attempt == 1 else 3600)
        case b"ack": message.ack(); raise ValueError
        case name if name.startswith(b"other") and not os.path.exists(name):
            open(name, "w").close()
            time.sleep(60)

async def mishaps_async(message):
    mishaps(message)

async def exiting_in_a_task(message):
    async def leave():
        sys.exit(3)

    print(message.body.decode(), flush=True)
    if message.body == b"culprit":
        await asyncio.create_task(leave())
    while not os.path.exists("go"):
        await asyncio.sleep(0.01)

def closing_files(message):
    os.closerange(3, 1000)

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def describe(message):
    print(json.dumps(message_json(message)), flush=True)
    if message.attempt == 1 and message.tag:
        raise ValueError

def quick_or_stuck(message):
    if message.body == b"stuck":
        wait_for("go")
    os.write(1, message.body + b"\\n")

def holding_the_lock(message):
    os.write(1, b"%s\\n" % message.body)
    if message.body == b"hold":
        ctypes.PyDLL(None).sleep(60)

def not_awaited(message):
    return asyncio.sleep(0)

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
    client.send_batch("t", ["1"] * 4, queue=0)
    pids = {int(process.stdout.readline()) for _ in range(2)}
    assert len(pids) == 2
    os.kill(pids.pop(), signal.SIGTERM)  # systemd signals the children too
    process.terminate()
    assert "waiting for the handlers of 2 messages" in finish(process)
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


def dead_letters(client):
    return {letter.message.body.decode(): letter.error for letter in client.admin.dead_letters("g")}


@pytest.mark.parametrize("handler", ["mishaps", "mishaps_async", "mishaps_async --trio"])
def test_what_a_handler_raises_or_decides_concerns_its_own_message(worker, mqcluster_broker, handler):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=2, retry_delays=[0])
    raised = ["SystemExit", "KeyboardInterrupt", "CancelledError", "Unprintable"]
    client.send_batch("t", [*raised, "reject", "retry", "ack", "fine"])
    process = worker(*f"shop:{handler}".split())
    expected = [f"{name} {attempt}" for name in raised for attempt in (1, 2, 3)]
    expected += ["reject 1", "retry 1", "retry 2", "ack 1", "fine 1"]
    assert sorted(process.stdout.readline().strip() for _ in expected) == sorted(expected)
    process.terminate()
    assert process.stdout.read() == ""
    assert "starting another" not in finish(process)
    errors = {name: error.partition(":")[0] for name, error in dead_letters(client).items()}
    assert errors == {name: name for name in raised} | {"reject": "no such customer"}
    assert client.admin.group("g").feeds[0].retrying == 1


def test_an_exit_in_a_task_that_a_handler_awaits_spares_the_other_jobs(worker, mqcluster_broker, tmp_path):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=0)
    client.send("t", "other")
    process = worker("shop:exiting_in_a_task", "--concurrency", "2", "--idle", "100ms")
    assert process.stdout.readline() == "other\n"
    client.send("t", "culprit")
    assert any("the handler failed" in line for line in process.stderr)
    (tmp_path / "go").touch()
    assert "starting another" not in finish(process)
    assert (dead_letters(client), client.admin.group("g").lag) == ({"culprit": "SystemExit: 3"}, 0)


def test_a_process_that_can_no_longer_reach_the_supervisor_is_replaced(worker, mqcluster_broker):
    mqcluster_broker.client.send("t", "")
    process = worker("shop:closing_files", "--concurrency", "2", "--idle", "100ms")
    assert "starting another" in finish(process)
    assert mqcluster_broker.client.admin.group("g").lag == 0


def test_a_worker_that_cannot_start_its_processes_says_why(mqcluster_broker):
    command = 'ulimit -n 24; exec "$0" -m mqcluster worker os.path:isdir --topic t --group g --processes 16'
    done = subprocess.run(["sh", "-c", command, sys.executable], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1 and "cannot start a worker process: Too many open files" in done.stderr


def test_a_handler_sees_the_message_as_the_library_gives_it(worker, mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.update_group("g", retry_delays=[0])
    client.send_batch("t", [b"\xff", "plain"], queue=0)
    client.send("t", "é", tag="x", keys=["k"], shard_key="s", properties={"a": "1"}, delay=0.001)
    process = worker("shop:describe")
    seen = [json.loads(process.stdout.readline()) for _ in range(4)]
    with client.subscribe("t", idle=0) as messages:
        expected = {message.id: message_json(message) for message in messages}
    assert {each["id"]: each for each in seen if each["attempt"] == 1} == expected
    (again,) = [each for each in seen if each["attempt"] == 2]
    times = {"stored_at": None, "due_at": None, "attempt": None}
    assert again | times == expected[again["id"]] | times


def test_a_retry_in_place_shows_its_attempt_and_keeps_its_keys_order(worker, mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.update_group("g", retry_delays=[0])
    client.send_batch("t", ["first", "second"], tag="fails once", shard_key="k")
    process = worker("shop:describe", "--ordered", "--processes", "2")
    seen = [json.loads(process.stdout.readline()) for _ in range(4)]
    assert [(each["offset"], each["attempt"]) for each in seen] == [(0, 1), (0, 2), (1, 1), (1, 2)]


def test_no_message_waits_behind_a_job_that_was_expected_to_be_quick(worker, mqcluster_broker, tmp_path):
    bodies = [str(number) for number in range(600)]
    mqcluster_broker.client.send_batch("t", [*bodies[:300], "stuck", *bodies[300:]], queue=0)
    process = worker("shop:quick_or_stuck", "--concurrency", "2", "--idle", "100ms")
    assert sorted(process.stdout.readline().strip() for _ in bodies) == sorted(bodies)
    (tmp_path / "go").touch()
    assert process.stdout.read() == "stuck\n"
    assert finish(process) == ""
    assert mqcluster_broker.client.admin.group("g").lag == 0


def test_an_earlier_topic_goes_first(worker, mqcluster_broker):
    mqcluster_broker.client.send_batch("bulk", ["bulk"] * 3)
    mqcluster_broker.client.send_batch("t", ["urgent"] * 3)
    process = worker("shop:quick_or_stuck", "--topic", "bulk", "--idle", "100ms")
    assert process.stdout.read().split() == ["urgent"] * 3 + ["bulk"] * 3


def test_a_handler_whose_result_nothing_would_await_stops_the_worker(worker, mqcluster_broker):
    mqcluster_broker.client.send("t", "")
    assert "nothing would await" in finish(worker("shop:not_awaited"), 2)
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
