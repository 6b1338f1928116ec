"""`join`, `dev`, and the commands that look after a group."""

import os
import signal
import socket

import pytest
from support import PATIENCE_S

from mqcluster.protocol.net.address import free_addresses, split_address


def is_listening(address):
    with socket.socket() as sock:
        return sock.connect_ex(split_address(address)) == 0


def test_join_refuses_a_taken_port(shell, tmp_path):
    (address,) = free_addresses(1)
    with socket.create_server(split_address(address)):
        assert "already in use" in shell.fail("join", "--listen", address, "--data-dir", tmp_path / "data")
        assert "--port" in shell.fail("dev", "--port", split_address(address)[1])


def test_join_refuses_an_address_that_is_not_loopback(shell, tmp_path):
    err = shell.fail("join", "--listen", "0.0.0.0:0", "--data-dir", tmp_path / "data", status=2)
    assert "not a loopback address" in err
    assert not (tmp_path / "data").exists()


def test_join_refuses_a_read_only_directory(shell, tmp_path):
    (tmp_path / "data").mkdir(mode=0o500)
    # Root ignores permissions only while it has its capabilities.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    err = shell.fail("join", "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data", prefix=prefix)
    assert "cannot write to the data directory" in err


def test_join_reads_its_variables_locks_its_directory_and_stops_on_ctrl_c(shell, tmp_path):
    (shell.servers,) = free_addresses(1)
    variables = {"LISTEN": shell.servers, "DATA_DIR": str(tmp_path / "data"), "BROKER_GROUP": "overruled"}
    env = {f"MQCLUSTER_{name}": value for name, value in (variables | {"AUTO_CREATE_TOPICS": "false"}).items()}
    broker = shell.start("join", "--broker-group", "east", env=env)
    assert "mqcluster topic create" in shell.fail("produce", "orders", "x")
    assert shell.json("status")["groups"][0]["name"] == "east"
    assert f"(process {broker.pid})" in shell.fail("join", "--listen", "127.0.0.1:0", env=env)
    assert "locked" in shell.fail("verify", tmp_path / "data")
    assert "locked" in shell.fail("recover", tmp_path / "data", "--yes")
    broker.send_signal(signal.SIGINT)
    assert "has left" not in shell.finish(broker)[1]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_dev_leaves_no_broker_behind(shell, tmp_path, signal_number):
    (address,) = free_addresses(1)
    dev = shell.start("dev", "--brokers", 1, "--port", split_address(address)[1])
    assert dev.stdout.readline().decode().strip() == address
    assert is_listening(address)
    dev.send_signal(signal_number)
    shell.finish(dev, 0 if signal_number == signal.SIGINT else -signal_number)
    shell.until(lambda: not is_listening(address))
    assert signal_number == signal.SIGKILL or not list(tmp_path.iterdir())


def test_dev_says_why_a_broker_did_not_start(shell):
    port = split_address(free_addresses(1)[0])[1]
    err = shell.fail("dev", "--brokers", 1, "--port", port, env={"MQCLUSTER_MIN_FREE": "lots"})
    assert "did not start" in err
    assert "not a size" in err


def test_transfer_scrub_handover_and_leave(shell):
    group = shell.group(3)
    first, _, third = group.addresses
    shell.until(lambda: sorted(shell.roles().values()) == ["follower", "follower", "leader"])
    shell.run("transfer", first)
    assert f"led by {first}" in shell.run("status")[0].decode()
    assert {report["address"] for report in shell.json("scrub")["brokers"]} == set(group.addresses)
    shell.run("leave", third)
    assert group.processes[third].wait(PATIENCE_S) == 0
    assert "has left its group" in group.log_file(third).read_text()
    leader, logged = group.processes[first], group.log_file(first).read_text()
    group.stop(first)
    assert leader.returncode == 0
    assert "no longer leading" in group.log_file(first).read_text().removeprefix(logged)


def test_produce_says_which_lines_are_in_doubt(shell):
    group = shell.group(1)
    shell.leader()
    producer = shell.start("produce", "orders", "--json", "--timeout", "2s", bufsize=0)
    producer.stdin.write(b"one\n\ntwo\n")
    assert all(producer.stdout.readline() for _ in range(2))
    group.processes[group.servers].send_signal(signal.SIGSTOP)
    producer.stdin.write(b"three\nfour\n")
    producer.wait(PATIENCE_S)  # with its input still open
    _, err = shell.finish(producer, 1)
    assert "Lines 1 to 3 were stored. Lines 4 to 5 may or may not be stored. Nothing from line 6 on" in err
