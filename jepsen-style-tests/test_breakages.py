"""The suite catches a product that is broken on purpose."""

import pytest
from faultsuite.run import Plan, run
from faultsuite.workloads import WORKLOADS

CASES = [(workload.name, breakage) for workload in WORKLOADS.values() for breakage in workload.breakages]


@pytest.mark.parametrize(("workload", "breakage"), CASES, ids=[breakage.name for _, breakage in CASES])
async def test_a_broken_broker_is_caught(tmp_path, workload, breakage):
    plan = Plan(
        tmp_path,
        workloads=(workload,),
        nemeses=(breakage.nemesis,),
        faults=breakage.faults,
        hold_s=0.5,
        breakage=breakage.name,
        groups=2 if WORKLOADS[workload].needs_several_groups else 1,
        patience_s=20,
    )
    summary = await run(plan)
    assert not summary.valid
    for checker in (breakage.caught_by, *breakage.also_caught_by):
        assert summary.violations[f"{workload}: {checker}"], str(summary)
