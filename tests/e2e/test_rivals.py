"""The slow tests that go with tests/test_rivals.py."""

import json

from tests.test_rivals import run_rivals


def test_a_small_run_measures_mqcluster_and_leaves_no_data(tmp_path):
    names, data, output = ["put-64k", "connections", "kill", "memory", "start"], tmp_path / "data", tmp_path / "json"
    done = run_rivals(*names, "--only", "mqcluster", "--runs", 1, "--scale", 0.02, "--dir", data, "--json", output)
    assert done.returncode == 0, done.stderr
    jobs = json.loads(output.read_text())["results"]["mqcluster"]
    assert sorted(jobs) == sorted(names)
    figures = [figure for job in jobs.values() for figure in job[""].items()]
    assert all(sample > 0 for name, (sample,) in figures if name != "deferred s")  # there may be no work left
    assert "meets" not in done.stdout
    assert list(data.iterdir()) == []
