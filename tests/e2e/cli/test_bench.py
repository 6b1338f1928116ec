"""The slow tests that go with tests/cli/test_bench.py."""

from tests.cli.test_bench import QUICK, names


def test_every_workload_gives_figures_and_leaves_only_what_was_there(shell):
    shell.group(1)
    shell.run("produce", "bench", "mine")
    rates = ["put", "records", "tasks", "consume", "together", "transactions", "release", "topics"]
    results = shell.json("bench", "send", *rates, *QUICK, "--size", "64KiB")
    assert 0 < results["send"]["p50"] <= results["send"]["p99"]
    assert [name for name, figures in results.items() if figures.get("rate", 0) > 0] == rates
    assert "bench-" not in names(shell, "topic") + names(shell, "group")
    assert shell.bodies("bench") == [b"mine"]
