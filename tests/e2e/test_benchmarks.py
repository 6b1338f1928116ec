"""The slow tests that go with tests/test_benchmarks.py."""

import json
import sys

from tests.test_benchmarks import run_benchmarks


def test_a_small_run_reports_each_row_and_leaves_no_data(tmp_path):
    names, data, output = ["put-1k", "put-1k-disk", "send-bare", "release-level"], tmp_path / "data", tmp_path / "json"
    done = run_benchmarks(*names, "--runs", 1, "--scale", 0.005, "--no-peers", "--dir", data, "--json", output)
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[4:]] == names
    beside_nats, *others = json.loads(output.read_text())["rows"]
    assert (beside_nats["reference"], beside_nats["verdict"]) == (None, "not measured")
    for row in others:
        assert row["ratio"] == row["ours"]["median"] / row["reference"]["median"] > 0
    assert list(data.iterdir()) == []


def test_a_small_run_of_jobs_goes_through_a_worker_and_many_members(tmp_path):
    names, output = ["jobs-empty", "members-settling"], tmp_path / "json"
    done = run_benchmarks(*names, "--runs", 1, "--scale", 0.005, "--no-peers", "--dir", tmp_path, "--json", output)
    assert done.returncode == 0, done.stderr
    assert [row["name"] for row in json.loads(output.read_text())["rows"] if row["ours"]] == names


def test_a_small_stress_run_gets_each_case_right_and_leaves_no_data(tmp_path):
    """The waits depend on the machine, so the exit status is not checked."""
    names, data, output = ["bad-fetch", "holes"], tmp_path / "data", tmp_path / "json"
    done = run_benchmarks(*names, "--scale", 0.01, "--dir", data, "--json", output, module="benchmarks.stress")
    assert [line.split()[1] for line in done.stdout.splitlines()[4:]] == names, done.stderr
    for (outcome,) in json.loads(output.read_text()).values():
        assert outcome["faults"] == [], done.stderr
        assert outcome["sends"] and outcome["elections"] is not None
    assert list(data.iterdir()) == []


def test_versions_are_measured_in_turns_in_rows_of_both_commands(tmp_path):
    names, data, output = ["rivals:put", "put"], tmp_path / "data", tmp_path / "json"
    options = ["--runs", 1, "--scale", 0.005, "--dir", data, "--json", output]
    done = run_benchmarks(sys.executable, *names, *options, module="benchmarks.versions")
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[4:]] == names
    these, others = json.loads(output.read_text())["samples"]
    assert these.keys() == others.keys() == {"rivals put", "ours.sending:pipelined 100"}
    assert these != others
    assert list(data.iterdir()) == []
