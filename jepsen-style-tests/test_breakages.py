"""The suite catches a product that is broken on purpose."""

import pytest
from faultsuite.run import Plan, run
from faultsuite.workloads import WORKLOADS

CASES = [(workload.name, breakage) for workload in WORKLOADS.values() for breakage in workload.breakages]
# A run of a few seconds may never reach the broken code at the moment when that does harm.
SEEDS = (1, 2, 3)


def plan_for(folder, workload, breakage, seed):
    return Plan(
        folder,
        seed=seed,
        workloads=(workload,),
        nemeses=(breakage.nemesis,),
        faults=breakage.faults,
        hold_s=0.5,
        breakage=breakage.name,
        groups=2 if WORKLOADS[workload].needs_several_groups else 1,
        patience_s=20,
    )


@pytest.mark.parametrize(("workload", "breakage"), CASES, ids=[breakage.name for _, breakage in CASES])
async def test_a_broken_broker_is_caught(tmp_path, workload, breakage):
    checkers = [f"{workload}: {checker}" for checker in (breakage.caught_by, *breakage.also_caught_by)]
    for seed in SEEDS:
        summary = await run(plan_for(tmp_path / str(seed), workload, breakage, seed))
        if not summary.valid:
            break
    assert not summary.valid
    for checker in checkers:
        assert summary.violations[checker], str(summary)
