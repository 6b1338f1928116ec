"""The command that measures mqcluster beside other brokers. None of them is needed here."""

import gzip
import importlib
import json
import subprocess
import sys
from pathlib import Path

import click
import pytest

ROOT = Path(__file__).parents[1]
RIVALS = ("Kafka", "RocketMQ", "RabbitMQ", "NATS")


def run_rivals(*arguments):
    command = [sys.executable, "-m", "benchmarks.rivals", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.rivals.{name}")


def test_a_later_file_replaces_a_failed_row_and_keeps_the_rest(tmp_path):
    def write(name, results):
        (tmp_path / name).write_text(json.dumps({"runs": [name], "versions": {}, "results": results}))
        return "--merge", tmp_path / name

    kafka = {"put": {"Java": "failed: no leader"}, "tasks": {"Java": {"rate": [7, 8, 9]}}}
    first = write("first", {"mqcluster": {"put": {"": {"rate": [30]}}}, "Kafka": kafka})
    done = run_rivals("--only", "none", *first)
    assert done.returncode == 1
    assert "- Kafka failed put from Java: `no leader`" in done.stdout
    done = run_rivals("--only", "none", *first, *write("second", {"Kafka": {"put": {"Java": {"rate": [20]}}}}))
    assert done.returncode == 0
    assert "| 30 | Java: 20 | 1.5x Kafka, Java | short of goal |" in done.stdout
    assert "Java: 8 (7 to 9)" in done.stdout


@pytest.mark.parametrize(
    ("name", "ours", "changes", "verdict"),
    [
        ("put", 200, {}, "meets goal"),
        ("put", 199, {}, "short of goal"),
        ("put", 200, {"NATS": {"Go": 1, "Python": 101}}, "short of goal"),
        ("put", 200, {"NATS": {"Go": "failed", "Python": 1}}, "goal not measured"),
        ("put", 200, {"NATS": {}}, "goal not measured"),
        ("put", 200, {"Kafka, no fsync": {"Java": 900}}, "meets goal"),
        ("put", 120, {"machine": {"": 150}}, "meets goal: at the machine's limit"),
        ("put", 119, {"machine": {"": 150}}, "short of goal"),
        ("send", 120, {"machine": {"": 100}}, "meets goal: at the machine's limit"),
        ("send", 121, {"machine": {"": 100}}, "short of goal"),
        ("kill", 50, {}, "meets floor; meets goal"),
        ("kill", 99, {}, "meets floor; short of goal"),
        ("kill", 50, {"RabbitMQ": {"Java": 50}}, "MISSES FLOOR; short of goal"),
        ("kill", 50, {"RabbitMQ": {}}, "floor not measured; goal not measured"),
        ("memory", 99, {"NATS": {"": 1}}, "meets floor"),
        ("memory", 99, {"Kafka": {"": 98}}, "MISSES FLOOR"),
        ("release", 200, {"Kafka": {}, "RabbitMQ": {}}, "meets floor; meets goal"),
    ],
)
def test_mqcluster_is_judged_against_the_best_client_of_every_rival(load, name, ours, changes, verdict):
    (row,) = (row for row in load("rows").ROWS if row.name == name)
    medians = {"mqcluster": {"": ours}} | {rival: {"native": 100} for rival in RIVALS} | changes

    def cell(median):
        return median if isinstance(median, str) else {row.key: [0.1, median, 10_000]}

    results = {system: {row.job: {c: cell(m) for c, m in clients.items()}} for system, clients in medians.items()}
    assert load("verdicts").judge(row, results).text == verdict


def test_records_are_read_as_people_save_them(load, tmp_path):
    path, read_records = tmp_path / "records.GZ", importlib.import_module("benchmarks.records").read_records
    path.write_bytes(gzip.compress(b'\xef\xbb\xbf{"k": 1, "t": "a"}\r\n\r\n{"k": null}'))
    assert read_records(path, "k", "t") == [(b'{"k": 1, "t": "a"}', "1", "a"), (b'{"k": null}', None, None)]
    with pytest.raises(click.UsageError, match="has the field 'tag'"):
        read_records(path, "k", "tag")
    path.write_bytes(gzip.compress(b"{}\n[]\n"))
    with pytest.raises(click.UsageError, match="record 2 is not"):
        read_records(path, "k", "t")
