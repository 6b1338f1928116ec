"""The slow tests that go with tests/cli/test_status.py."""

import json
import shutil
import signal

from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses
from tests.cli.test_status import WATCH


def wait_for(shell, watch, condition):
    """Return the first of the coming reports that meets the condition."""
    return shell.until(lambda: condition(report := json.loads(watch.stdout.readline())) and report)


def roles(report):
    return [sorted(member["role"] for member in group["members"]) for group in report["groups"]]


def test_a_watch_goes_on_through_a_failover_an_outage_and_a_new_group(shell):
    group = shell.group(3)
    first = shell.leader()
    watch = shell.start(*WATCH, "--json", "--servers", first)
    before = wait_for(shell, watch, lambda report: roles(report) == [["follower", "follower", "leader"]])
    assert before["error"] is None and before["time"].endswith("Z")

    group.kill(first)
    after = wait_for(shell, watch, lambda report: roles(report) == [["follower", "leader", "unreachable"]])
    assert after["groups"][0]["leader"] != first

    group.kill(*group.processes)
    outage = wait_for(shell, watch, lambda report: report["error"])
    assert "cannot reach" in outage["error"] and roles(outage) == [["unreachable"] * 3]

    for address in set(group.addresses) - {first}:  # neither is in --servers
        group.start(address)
    wait_for(shell, watch, lambda report: report["groups"][0]["leader"] and not report["error"])

    group.kill(*group.processes)
    for address in group.addresses:
        shutil.rmtree(group.data_dir(address))
        group.start(address)
    wait_for(shell, watch, lambda report: report["groups"][0]["id"] not in ("", before["groups"][0]["id"]))
    watch.send_signal(signal.SIGINT)
    assert shell.finish(watch)[1] == ""


def test_a_group_that_the_name_server_has_forgotten_is_called_missing_and_a_watch_keeps_its_brokers(shell, tmp_path):
    (shell.servers,) = free_addresses(1)
    name_server = shell.start("namesrv", "--listen", shell.servers)
    east, west = (
        LocalGroup(tmp_path / name, free_addresses(1), ["--broker-group", name, "--namesrv", shell.servers])
        for name in ("east", "west")
    )
    with east, west:
        shell.until(lambda: len(shell.json("status")["groups"]) == 2)
        watch = shell.start(*WATCH, "--json")
        wait_for(shell, watch, lambda report: roles(report) == [["leader"], ["leader"]])
        shell.run("topic", "create", "orders", "--broker-group", "west")
        assert shell.json("status")["missing"] == []
        west.kill(west.servers)
        name_server.kill()  # which forgets sooner than an expiry
        name_server.wait()
        shell.start("namesrv", "--listen", shell.servers)
        shell.until(lambda: [group["name"] for group in shell.json("status")["groups"]] == ["east"])
        shell.until(lambda: shell.json("status")["missing"] == ["west"])
        shell.until(lambda: b"Group west: missing" in shell.run("status")[0])
        wait_for(shell, watch, lambda report: roles(report) == [["leader"], ["unreachable"]])
        assert all(roles(json.loads(watch.stdout.readline()))[1:] == [["unreachable"]] for _ in range(3))
