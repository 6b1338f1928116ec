"""A backup that is taken under load, restored into a new group, and judged as the old group would be."""

import time
from functools import partial

import trio
from faultsuite.checkers.replicas import replicas
from faultsuite.cluster import open_cluster
from faultsuite.history import OK, UNKNOWN, History
from faultsuite.run import judge, under_load
from faultsuite.seams.disk import SEGMENT_BYTES
from faultsuite.workloads import WORKLOADS

from mqcluster.cluster.recovery.restore import restore
from mqcluster.storage.segments import Segments


def forget_what_followed(history, began, ended):
    """What ended before the backup began is in it. What overlapped it may be, and nothing later is."""
    history.ops[:] = [op for op in history.ops if op.start < ended]
    for op in history.ops:
        if op.outcome == OK and op.end >= began:
            op.outcome = UNKNOWN
            op.placed = []


def restore_first_member(path, cluster):
    (group,) = cluster.groups
    first = group.members[0]
    with path.open("rb") as file:
        restore(file, group.data_dir(first), first, lambda *_: None)


async def test_a_backup_under_load_restores_and_passes_the_checkers(tmp_path, monkeypatch):
    monkeypatch.setattr(Segments.__init__, "__defaults__", (SEGMENT_BYTES,))
    history = History()
    path = tmp_path / "backup"
    async with open_cluster(tmp_path / "old", 3) as old:
        workloads = [WORKLOADS[name](old, history, 1, 30) for name in ("queue", "timers")]
        async with under_load(old, history, workloads):
            await old.until("the load", lambda: sum(op.outcome == OK for op in history.ops) > 1000)
            began = time.time()
            await old.client.admin.backup(path)
            ended = time.time()
            await trio.sleep(0.3)
    forget_what_followed(history, began, ended)
    assert any(timer.due_ms > ended * 1000 for op in history.of("timers") for timer in op.placed)

    async with open_cluster(tmp_path / "new", 3, before_start=partial(restore_first_member, path)) as new:
        for workload in workloads:
            workload.cluster = new
            await workload.finish()
        (group,) = new.groups
        await group.stop(*group.members)
    verdicts = judge(history, workloads) | {"replicas": list(replicas(map(group.data_dir, group.members)))}
    assert {name: found for name, found in verdicts.items() if found} == {}
    assert not history.incidents
    assert sum(op.kind == "end" for op in history.ops) == len(workloads)
