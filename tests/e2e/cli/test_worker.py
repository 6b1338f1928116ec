"""The slow tests that go with tests/cli/test_worker.py."""

import os
import signal
import time

import pytest
from restoring import Restorable
from support import PATIENCE_S, running

from mqcluster.client.consumer.options import DEFAULT_DRAIN_S
from mqcluster.protocol.groups import LEASE_S, MEMBER_LEASE_S
from tests.cli.test_worker import dead_letters, finish
from tests.cli.test_worker import worker as worker


def test_a_process_that_dies_is_replaced_until_its_message_is_a_dead_letter(worker, mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=0)
    client.send_batch("t", [b"1", b"poison", b"2"])
    assert "starting another" in finish(worker("shop:deadly", "--idle", "200ms"))
    assert [letter.message.body for letter in client.admin.dead_letters("g")] == [b"poison"]


def test_worker_and_consume_show_an_outage_and_its_end_and_exit_after_a_restore(worker, tmp_path):
    with Restorable(tmp_path) as group:
        group.client.send("t", "0")
        working = worker("shop:slow", "--servers", group.address)
        with running("consume", "t", "--group", "other", "--servers", group.address) as consuming:
            processes = (working, consuming)
            assert all(process.stdout.readline() for process in processes)
            group.stop()
            for process in processes:
                assert any("broker group 'default' is unavailable: cannot reach" in line for line in process.stderr)
            group.start()
            for process in processes:
                assert any("broker group 'default' is available again" in line for line in process.stderr)
            group.restore()
            for process in processes:
                assert "broker group 'default' was restored or replaced" in finish(process, 1)


def test_a_process_that_dies_in_an_outage_does_not_stop_the_worker(worker, tmp_path):
    """Its replacement cannot connect the handler's client."""
    with Restorable(tmp_path) as group:
        group.client.send("t", "")
        process = worker("shop:plain", "--servers", group.address, "--timeout", "1s")
        with group.client.subscribe("out") as messages:
            pid = int(next(messages).properties["pid"])
        group.stop()
        os.kill(pid, signal.SIGKILL)
        waited = any("a worker process cannot connect" in line for line in process.stderr)
        group.start()
        assert waited
        group.client.send("t", "after")
        with group.client.subscribe("out") as messages:
            assert any(message.body == b"after" for message in messages)


def test_after_sigterm_a_long_job_keeps_its_message_and_finishes(worker, mqcluster_broker):
    """It outlasts both the member's lease and the library's own time to drain."""
    client = mqcluster_broker.client
    client.send("t", str(max(DEFAULT_DRAIN_S, MEMBER_LEASE_S) + 2))
    process = worker("shop:slow")
    process.stdout.readline()
    process.terminate()
    other = worker("shop:slow")
    assert "WARNING" not in finish(process)
    assert client.admin.group("g").lag == 0
    other.terminate()
    assert other.stdout.read() == ""


@pytest.mark.parametrize(
    ("culprit", "error"), [("exit", "status 113"), ("segfault", "SIGSEGV"), ("overrun", "time limit of 1s")]
)
def test_the_end_of_a_process_fails_one_attempt_of_its_cause_alone(worker, mqcluster_broker, culprit, error):
    client = mqcluster_broker.client
    client.admin.update_group("g", max_retries=0)
    client.send("t", culprit)
    process = worker("shop:mishaps", "--concurrency", "3", *["--time-limit", "1s"] * (culprit == "overrun"))
    assert process.stdout.readline() == f"{culprit} 1\n"
    time.sleep(0.4 * (culprit == "overrun"))  # so that the others' own time is not up with the culprit's
    client.send_batch("t", ["other-1", "other-2"])
    deadline = time.monotonic() + PATIENCE_S
    while client.admin.group("g").lag:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    process.terminate()
    assert all(line.endswith(" 1") for line in process.stdout.read().splitlines())
    finish(process)
    letters = dead_letters(client)
    assert letters.keys() == {culprit} and error in letters[culprit]


def test_no_message_waits_for_a_process_whose_job_holds_the_interpreter_lock(worker, mqcluster_broker):
    process = worker("shop:holding_the_lock", "--processes", "2", "--concurrency", "2")
    mqcluster_broker.client.send("t", "hold")
    assert process.stdout.readline() == "hold\n"
    bodies = [str(number) for number in range(20)]
    mqcluster_broker.client.send_batch("t", bodies)
    assert sorted(process.stdout.readline().strip() for _ in bodies) == sorted(bodies)


def test_a_job_that_holds_the_interpreter_lock_keeps_its_message_through_a_restart_of_the_broker(worker, tmp_path):
    with Restorable(tmp_path) as group:
        group.client.send("t", "hold")
        holder = worker("shop:holding_the_lock", "--servers", group.address)
        assert holder.stdout.readline() == "hold\n"
        other = worker("shop:holding_the_lock", "--servers", group.address)
        group.stop()
        group.start()
        time.sleep(LEASE_S + 1)
        group.client.send("t", "next")
        assert other.stdout.readline() == "next\n"
