"""A slice of the simulation. For more seeds: PYTHONPATH=tests python -m simulation 0 2000"""

import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from simulation.checker import Violation
from simulation.commands import never_seen
from simulation.guards import without
from simulation.run import simulate

from mqcluster.storage.records import LogDamaged

SEEDS = 60


def test_a_slice_of_seeds_passes_and_meets_every_kind_of_event():
    totals = Counter()
    for seed in range(SEEDS):
        try:
            totals += simulate(seed).totals
        except Exception as error:
            error.add_note(f"Repeat it with: PYTHONPATH=tests python -m simulation {seed} {seed + 1}")
            raise
    for event in (
        "elections",
        "crashes",
        "configuration changes",
        "snapshots",
        "wipes",
        "damaged tails",
        "unsure starts",
    ):
        assert totals[event] >= 10, event
    for event in ("TruncateLog", "Relocate", "ThinLog"):
        assert totals[f"{event} took effect"] >= 10, event
    for event in (
        "recycled segments",
        "snapshots after a truncation",
        "snapshots with gaps",
        "failed syncs",
        "parked transactions",
    ):
        assert totals[event] >= 10, event
    for event in ("acknowledged sends", "released messages", "cancels", "decided transactions", "consumed messages"):
        assert totals[event] >= 100, event
    assert totals["messages held through an election"] and totals["changes of a write count"]
    assert not never_seen(totals), "Cover each command in tests/simulation/workloads/errands.py."


def test_a_seed_runs_the_same_in_every_process():
    program = (
        "from simulation.run import simulate\n"
        "for world in map(simulate, range(3)): print(world.now, world.rng.random(), world.checker.committed)"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env={**environment, "PYTHONHASHSEED": hash_seed})
        for hash_seed in "12"
    )
    assert len(first) > 1000
    assert first == second


@pytest.mark.parametrize(
    "guard",
    [
        "log is synced",
        "ack waits for sync",
        "leader counts itself when synced",
        "tail is written again",
        "term is synced",
        "vote waits for sync",
        "leader hands over to leave",
        "everyone is enough",
        "a stale release does nothing",
        "the first decision stands",
        "retention keeps what is owed",
        "a member claims what it has in hand",
        "a key is the same in every queue",
    ],
)
@pytest.mark.plants_bugs
def test_it_notices_a_guard_that_is_removed(guard):
    """No seed is named, since any change to the timing gives each seed another run."""
    with without(guard), pytest.raises(Violation):
        for seed in range(500):
            with suppress(KeyError, LogDamaged):  # a broken broker may also crash, which is not the checker's catch
                simulate(seed)
