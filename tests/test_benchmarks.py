"""The benchmark command runs, and judges rows by their targets."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_benchmarks(*arguments, module="benchmarks"):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.figures")


def test_a_run_too_big_for_the_disk_is_refused(tmp_path):
    done = run_benchmarks("put", "--scale", 1e6, "--no-peers", "--dir", tmp_path)
    assert done.returncode == 1
    assert "Choose another disk with --dir" in done.stderr
    assert "not measured" in done.stdout


def test_an_unknown_row_is_named():
    done = run_benchmarks("putt")
    assert done.returncode == 2
    assert "no row or suite 'putt'" in done.stderr


@pytest.mark.parametrize(
    ("unit", "floor", "goal", "ours", "verdict"),
    [
        ("msg/s", (10, 0), (25, 0), 199, "MISSES FLOOR"),
        ("msg/s", (10, 0), (25, 0), 200, "meets floor"),
        ("msg/s", (10, 0), (25, 0), 500, "meets goal"),
        ("MB/s", None, (0.8, 0), 15, "short of goal"),
        ("ms", (1.2, 0), (0.5, 0), 13, "MISSES FLOOR"),
        ("ms", (0, 300), (0, 50), 51, "meets floor"),
        ("MB", (1, 50), None, 60, "meets floor"),
        ("MB", (1, 50), None, 61, "MISSES FLOOR"),
    ],
)
def test_medians_are_judged_against_the_best_way_of_the_reference(figures, unit, floor, goal, ours, verdict):
    targets = [target and figures.Target(*target) for target in (floor, goal)]
    row = figures.Row("row", "", unit, figures.figure("ours", key="key"), figures.figure("peer"), *targets)
    samples = {
        row.ours.measurement: {"key": [0, ours, 10_000]},
        row.reference.measurement: {"one way": [9, 10, 99], "another": [1, 20, 21]},
    }
    summaries = [figures.summarise(row, figure, samples) for figure in (row.ours, row.reference)]
    assert figures.verdict(row, *summaries) == verdict


@pytest.mark.parametrize(
    ("elections", "longest_wait_ms", "faults", "verdict"),
    [
        (0, 50, [], "meets goal"),
        (0, 250, [], "meets floor"),
        (0, 251, [], "MISSES FLOOR"),
        (1, 5, [], "MISSES FLOOR"),
        (None, 5, [], "MISSES FLOOR"),
        (0, 5, ["a message is missing"], "MISSES FLOOR"),
    ],
)
def test_a_stress_case_is_judged_by_its_longest_wait(monkeypatch, elections, longest_wait_ms, faults, verdict):
    monkeypatch.syspath_prepend(ROOT)
    outcome = importlib.import_module("benchmarks.stress.outcome")
    sends = [outcome.Send(0, wait_ms / 1000, None) for wait_ms in [longest_wait_ms] + [1] * 200]
    assert outcome.Outcome(elections, 1.0, sends, faults).verdict == verdict
