"""The slice of fault runs for CI: every nemesis, under every workload, on three and on five brokers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from faultsuite.history import Fault, History
from faultsuite.report import write_report
from faultsuite.run import Plan, available_nemeses
from faultsuite.summary import summarize
from faultsuite.workloads import WORKLOADS, workloads_for

NEMESES = available_nemeses(WORKLOADS)
EXPECTED_OPERATIONS = (
    *("queue: send", "queue: put", "queue: read", "timers: send", "timers: put", "timers: cancel"),
    *("recurring: add", "recurring: read"),
    *("group: ack", "retry: retry", "retry: dead-letter", "ordered: ack", "ordered: retry", "ordered: resize"),
    *("bank: commit", "bank: rollback", "bank: kill", "outbox: credit", "outbox: kill"),
    *("queue: find", "timers: find", "bank: find", "rocketmq: send", "rocketmq: read"),
    *("broadcast: deliver", "broadcast: commit", "request-reply: send", "request-reply: handle"),
    *("rocketmq-transactions: commit", "rocketmq-transactions: rollback", "rocketmq-locks: lock"),
    *("rocketmq-grpc: send", "rocketmq-grpc: ack"),
    *("steady: stall", "steady: deliver", "redrive: redrive", "redrive: purge", "redrive: redelivery"),
)
# Five brokers under every workload need more than two cores.
ONLY_ON_THREE = ("broadcast", "request-reply", "rocketmq-transactions", "rocketmq-locks", "rocketmq-grpc")
# This nemesis mostly waits, and the number of brokers makes no difference to it.
ONLY_ON_THREE += ("outlast-lease",)
# A stall lasts until the clients go on, so any limit tells a slow machine from a client that is stuck for good.
PAUSE_LIMIT_S = 25


def command(*arguments):
    return subprocess.run([sys.executable, Path(__file__).parent, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("brokers", "seed", "left_out"), [(3, 1, ()), (5, 2, ONLY_ON_THREE)], ids=["3", "5"])
def test_the_promises_hold_under_every_nemesis(tmp_path, brokers, seed, left_out):
    workloads = [name for name in workloads_for(groups=1) if name not in left_out]
    nemeses = [name for name in NEMESES if name not in left_out]
    out = tmp_path / "run"
    options = ["--seed", seed, "--brokers", brokers, "--faults", len(nemeses), "--pause-limit", PAUSE_LIMIT_S]
    done = command(*options, "--workload", ",".join(workloads), "--nemesis", ",".join(nemeses), "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr

    summary = json.loads((out / "summary.json").read_text())
    assert summary["valid"] and "replicas" in summary["violations"]
    assert summary["faults"].keys() == set(nemeses)
    for kind in EXPECTED_OPERATIONS:
        assert kind.partition(":")[0] in left_out or summary["operations"][kind]["ok"] > 0
    assert summary["pause_s"].keys() == {"sender", "reader", "member"}
    events = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    assert sum(event["event"] == "fault" for event in events) == len(nemeses)
    assert (out / "report.html").read_text().count('class="fault"') == len(nemeses)


def test_the_promises_hold_while_the_log_is_thinned_around_topics_that_stay(tmp_path):
    faults = "power-cut,power-cut-all,outrun,bit-flip,wipe"
    done = command("--retention", "--workload", "queue,timers", "--nemesis", faults, "--faults", 5, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("hosts", ["loopback", "namespaces"])
def test_the_promises_hold_in_two_groups(tmp_path, hosts):
    if hosts == "namespaces" and subprocess.run("unshare -rn nft list ruleset", shell=True).returncode:
        pytest.skip("it needs nftables, and leave to make network namespaces")
    faults = "kill-name-servers,group-down,resize,partition-halves,isolate-leader,kill-leader"
    options = ["--groups", 2, "--retention", "--nemesis", faults, "--faults", 6, "--out", tmp_path]
    done = command(*options, *["--namespaces", "--workload", "queue,retry,extend"] * (hosts == "namespaces"))
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["faults"].keys() == set(faults.split(","))
    for kind in ("extend: extend", "extend: retry", "extend: drained"):
        assert summary["operations"][kind]["ok"] > 0


def test_the_command_refuses_bad_input_by_name(tmp_path):
    done = command("--nemesis", "pause,meteor")
    assert done.returncode == 2 and "'meteor' is not one of" in done.stderr
    done = command("--workload", "extend")
    assert done.returncode == 2 and "extend needs --groups 2" in done.stderr
    (tmp_path / "earlier").touch()
    done = command("--out", tmp_path)
    assert done.returncode == 2 and "is not empty" in done.stderr


def test_the_report_gives_a_bad_verdict_and_keeps_text_as_text(tmp_path):
    history = History()
    history.begin("queue", "sender", "send", ["a"]).finish()
    history.faults.append(Fault("pause", history.ops[0].start, "<script>"))
    summary = summarize(Plan(tmp_path), history, {"phantom": ["<script> was read"]})
    write_report(tmp_path / "report.html", summary, history)
    page = (tmp_path / "report.html").read_text()
    assert "Invalid: 1 violation" in page and "&lt;script&gt; was read" in page and "<script>" not in page
