"""What only plain threads have: sharing, fork, Ctrl-C and the exit."""

import logging
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import PATIENCE_S

import mqcluster
from mqcluster import blocking


def start(program):
    prelude = "import os, sys, time\nfrom mqcluster import blocking\nclient = blocking.connect()\n"
    # From 3.12 on, Python warns of any fork in a process that has threads.
    command = [
        sys.executable,
        "-W",
        "ignore:This process:DeprecationWarning",
        "-u",
        "-c",
        prelude + textwrap.dedent(program),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    out, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == status, errors
    assert status or not errors
    return out


def bodies(brokers, topic="t"):
    with brokers.client.subscribe(topic, idle=0) as messages:
        return sorted(message.body.decode() for message in messages)


@pytest.mark.parametrize("group", [None, "g"])
def test_threads_share_a_client_a_producer_and_a_subscription(mqcluster_broker, group, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    request.addfinalizer(partial(threading.setprofile, None))
    sys.setswitchinterval(1e-5)
    threading.setprofile(lambda *_: None)  # so that threads can switch at every call
    client = mqcluster_broker.client

    def put(name):
        client.send("other", name)
        return {f"{name}{number}": producer.put("t", f"{name}{number}".encode()) for number in range(5000)}

    def read(_):
        return [(message.body.decode(), message.id, message.ack()) for message in messages]

    with ThreadPoolExecutor(4) as pool:
        with client.producer() as producer:
            sent = [pair for part in pool.map(put, "abcd") for pair in part.items()]
        with client.subscribe("t", group=group, idle=0.1) as messages:
            got = [row[:2] for part in pool.map(read, range(4)) for row in part]
    assert sorted(got) == sorted((body, pending.result().id) for body, pending in sent)
    assert group is None or client.admin.group(group).lag == 0


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "raise KeyError"])
def test_what_is_open_at_exit_is_flushed_and_committed_but_no_transaction_is(mqcluster_broker, ending):
    mqcluster_broker.client.send("in", b"")
    program = f"""
        producer = client.producer()
        next(client.subscribe("in", group="g")).ack()
        client.transaction("t", b"undecided", producer_group="p").__enter__()
        for number in range(5000):
            producer.put("t", str(number))
        {ending}
    """
    finish(start(program), int("raise" in ending))
    assert bodies(mqcluster_broker) == sorted(map(str, range(5000)))
    assert mqcluster_broker.client.admin.group("g").lag == 0


def test_a_forked_child_connects_again_and_repeats_nothing_of_its_parent(mqcluster_broker):
    program = """
        import multiprocessing
        producer = client.producer()
        messages = client.subscribe("t")
        for number in range(3):
            for _ in range(1000):
                producer.put("t", b"parent")
            if not (pid := os.fork()):
                client.send("t", b"sent")
                producer.put("t", b"put")
                try:
                    next(messages)
                except blocking.InvalidRequest as error:
                    print(error)
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
        child = multiprocessing.get_context("fork").Process(target=producer.put, args=("t", b"put"))
        child.start()
        child.join()
        client.send("t", b"sent")
    """
    assert finish(start(program)).count("before the process forked") == 3
    assert bodies(mqcluster_broker) == ["parent"] * 3000 + ["put"] * 4 + ["sent"] * 4


@pytest.mark.parametrize(
    "call",
    [
        "blocking.connect('127.0.0.1:1')",
        "client.request('nobody', b'')",
        "next(client.subscribe('empty'))",
        "with client.subscribe('empty', group='g') as messages: list(messages)",
        "client.answer_checks('p', print)",
        "threading.Thread(target=ask, daemon=True).start(); client.respond('q', wait, group='g')",
        "client.consume('t', lambda m: m.body and time.sleep(60), group='g')",
        "client.consume('t', lambda m: m.body and time.sleep(60), group='g', concurrency=2)",
    ],
)
def test_ctrl_c_ends_any_call_with_what_was_handled_acknowledged(mqcluster_broker, call):
    mqcluster_broker.client.send_batch("t", [b"", b"slow"])
    prelude = """
        import signal, threading
        signal.signal(2, signal.default_int_handler)
        def ask():
            try:
                client.request("q", b"")
            except blocking.Error:
                pass
        def wait(message):
            time.sleep(60)
        print()
    """
    process = start(textwrap.dedent(prelude) + call)
    process.stdout.readline()
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    # Well under the 10 s of a drain and the 30 s of a timeout.
    process.wait(5)
    assert "\nKeyboardInterrupt\n" in process.stderr.read()
    finish(process, -signal.SIGINT)
    assert "consume" not in call or mqcluster_broker.client.admin.group("g").lag == 1


@pytest.mark.parametrize(("work_s", "lag"), [(0.5, 1), (60, 2)])
@pytest.mark.parametrize("api", ["blocking", "aio"])
def test_sigterm_drains_and_then_ends_the_process(mqcluster_broker, api, work_s, lag):
    mqcluster_broker.client.send_batch("t", [b"1", b"2"])
    program = f"""
        import asyncio
        from mqcluster import aio
        producer = client.producer()
        def handle(message):
            print()
            time.sleep({work_s})
            producer.put("out", message.body, on_done=lambda _: (time.sleep(0.3), print("flushed")))
        async def main():
            async with aio.connect() as own:
                await own.consume("t", handle, group="g", drain_timeout=1.5)
        asyncio.run(main()) if "{api}" == "aio" else client.consume("t", handle, group="g", drain_timeout=1.5)
    """
    process = start(program)
    process.stdout.readline()
    process.terminate()
    assert ("flushed" in finish(process, -signal.SIGTERM)) == (lag == 1)
    assert mqcluster_broker.client.admin.group("g").lag == lag
    assert bodies(mqcluster_broker, "out") == ["1"] * (2 - lag)


def test_one_handler_runs_on_the_calling_thread_and_may_close_the_client(mqcluster_broker):
    mqcluster_broker.client.send("t", b"")
    client = blocking.connect()
    threads = []
    client.consume("t", lambda _: (threads.append(threading.current_thread()), client.close()), group="g")
    assert threads == [threading.current_thread()]
    assert mqcluster_broker.client.admin.group("g").lag == 0


def test_a_close_lets_a_running_handler_use_its_producer_and_its_transaction(mqcluster_broker):
    mqcluster_broker.client.send("in", b"")
    client = blocking.connect()

    def handle(message):
        with client.producer() as producer, client.transaction("t", b"committed", producer_group="p"):
            client.close()
            time.sleep(0.1)
            producer.put("t", b"put")

    client.consume("in", handle, group="g")
    assert bodies(mqcluster_broker) == ["committed", "put"]


def test_a_transaction_that_a_close_cuts_short_does_not_pass_for_committed(mqcluster_broker):
    client = blocking.connect()
    with pytest.raises(mqcluster.UnknownOutcome, match="back-check"), client.transaction("t", b"", producer_group="p"):
        client.close()


def test_a_child_that_a_handler_forks_flushes_at_its_exit_and_can_be_terminated(mqcluster_broker):
    mqcluster_broker.client.send("in", b"")
    program = """
        from multiprocessing import get_context
        producer = client.producer()
        def handle(message):
            for target, arguments in ((producer.put_many, ("t", [b"x"] * 1000)), (time.sleep, (60,))):
                (child := get_context("fork").Process(target=target, args=arguments)).start()
                if target is time.sleep:
                    time.sleep(0.2)
                    child.terminate()
                child.join()
        client.consume("in", handle, group="g", idle=0.05)
    """
    finish(start(program))
    assert len(bodies(mqcluster_broker)) == 1000


def test_a_close_in_a_signal_handler_that_has_interrupted_a_put_still_flushes(mqcluster_broker):
    program = """
        producer = client.producer()
        producer.put("t", b"x")
        with producer._buffer._lock:
            client.close()
    """
    finish(start(program))
    assert bodies(mqcluster_broker) == ["x"]


def test_an_interrupted_block_finishes_every_handle_behind_a_slow_callback(mqcluster_broker):
    calling = threading.Event()
    with pytest.raises(KeyboardInterrupt), mqcluster_broker.client.producer() as producer:
        producer.put("t", b"", on_done=lambda _: (calling.set(), time.sleep(1)))
        calling.wait()
        behind = producer.put("t", b"")
        raise KeyboardInterrupt
    assert behind.done and producer.stored == 2


def test_sigterm_ends_a_consumer_that_cannot_join(mqcluster_broker):
    process = start("print(); time.sleep(0.3); print(); client.consume('t', print, group='g', timeout=1)")
    process.stdout.readline()
    mqcluster_broker.kill_leader()
    process.stdout.readline()
    time.sleep(0.2)
    process.terminate()
    finish(process, -signal.SIGTERM)


def test_an_async_handler_is_refused_and_acknowledges_nothing(mqcluster_broker):
    class Later:
        def __await__(self):
            yield

    async def handle(message):
        pass

    client = mqcluster_broker.client
    client.send("t", b"")
    for handler in (handle, lambda _: Later()):
        with pytest.raises(mqcluster.InvalidRequest, match=r"mqcluster\.aio"):
            client.consume("t", handler, group="g")
    assert client.admin.group("g").lag == 1


def test_a_message_that_kills_its_worker_is_blamed_alone(mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=0)
    client.send_batch("t", [str(number) for number in range(50)])
    program = """
        def handle(message):
            time.sleep(0.01)
            if message.body == b"20":
                os._exit(9)
        client.consume("t", handle, group="g", concurrency=4, idle=0.3)
    """
    for _ in range(6):
        with start(program) as process:
            if process.wait(PATIENCE_S) == 0:
                break
    assert [letter.message.body for letter in client.admin.dead_letters("g")] == [b"20"]
    assert client.admin.group("g").lag == 0


def test_embedding_touches_no_signal_or_logging_and_a_failure_reaches_the_program(tmp_path, monkeypatch):
    def state():
        return (
            list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))),
            logging.root.level,
            logging.root.handlers[:],
        )

    def fail(fd):
        raise OSError(5, "Input/output error")

    before = state()
    with (
        pytest.raises(mqcluster.BrokerFailed, match="Input/output"),
        blocking.embed(tmp_path, listen="127.0.0.1:0") as broker,
    ):
        broker.client.send("t", b"")
        assert state() == before
        monkeypatch.setattr("os.fdatasync", fail)
        with pytest.raises(mqcluster.Error):
            broker.client.send("t", b"")
        with pytest.raises(mqcluster.BrokerFailed):
            broker.wait_until_left()
