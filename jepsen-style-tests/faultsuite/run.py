"""One run: start the brokers, load them, injure them, heal them, read everything back, and judge."""

import math
import shutil
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import trio

from faultsuite.checkers.brokers import crashes, recovery
from faultsuite.checkers.replicas import replicas
from faultsuite.cluster import CLIENTS, PAUSE_LIMIT_S, open_cluster
from faultsuite.history import OK, History, Incident
from faultsuite.nemeses import NEMESES
from faultsuite.nemeses.outrun import outrun
from faultsuite.nemeses.rounds import run_rounds
from faultsuite.nemeses.spanning import SPANNING
from faultsuite.report import write_report
from faultsuite.seams.retention import SHORT_RETENTION
from faultsuite.servers import Stuck
from faultsuite.summary import summarize
from faultsuite.workloads import WORKLOADS, workloads_for
from faultsuite.workloads.retentions import MIXED_RETENTIONS
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.holes import THINNED_FILE

BREAKAGES = {breakage.name: breakage for workload in WORKLOADS.values() for breakage in workload.breakages}


@dataclass(frozen=True)
class Plan:
    """The settings of one run."""

    folder: Path
    seed: int = 1
    workloads: tuple[str, ...] = workloads_for(groups=1)
    nemeses: tuple[str, ...] = ("mix",)
    brokers: int = 3  # in each group
    duration_s: float | None = None  # no round starts after this long,
    faults: int | None = None  # or after this many faults
    hold_s: float | None = None  # how long each fault lasts; by default it varies
    breakage: str | None = None
    retention: bool = False  # whether the log is truncated all through the run
    groups: int = 1  # several come with two name servers
    namespaces: bool = False  # whether each server has a network namespace, and TLS
    timeout_s: float = 3.0  # the longest that a workload's call waits
    recovery_limit_s: float = 20.0
    pause_limit_s: float = PAUSE_LIMIT_S
    patience_s: float = 60.0  # the longest that the suite waits for anything


def available_nemeses(workloads, retention=False, groups=1):
    own = [nemesis for name in workloads for nemesis in WORKLOADS[name].nemeses] + [outrun] * retention
    own += SPANNING if groups > 1 else ()
    return NEMESES | {nemesis.name: nemesis for nemesis in own}


async def run(plan, scenario=None):
    """Carry out a plan, write its files and return its summary. `scenario(group)` stands in for the nemeses."""
    history = History()
    breakage = BREAKAGES.get(plan.breakage)
    try:
        with breakage.patch() if breakage and breakage.in_clients else nullcontext():
            verdicts = await _carry_out(plan, history, scenario)
    finally:
        history.save(plan.folder / "history.jsonl")
    logs = {path.name: path.read_text(errors="replace") for path in plan.folder.glob("*-*.log")}
    verdicts["recovery"] = list(recovery(history, plan.recovery_limit_s))
    verdicts["crashes"] = list(crashes(history, logs))
    return _write_up(plan, history, verdicts)


async def _carry_out(plan, history, scenario):
    breakage = BREAKAGES.get(plan.breakage)
    patches = [breakage.target] if breakage and not breakage.in_clients else []
    patches += [SHORT_RETENTION] if plan.retention else []
    options = {"groups": plan.groups, "namespaces": plan.namespaces, "patience_s": plan.patience_s}
    options["pause_limit_s"] = plan.pause_limit_s
    options["gateways"] = any(WORKLOADS[name].needs_gateways for name in plan.workloads)
    async with open_cluster(plan.folder, plan.brokers, patches=patches, **options) as cluster:
        kinds = [*map(WORKLOADS.get, plan.workloads), *(MIXED_RETENTIONS if plan.retention else ())]
        workloads = [kind(cluster, history, plan.seed, plan.timeout_s) for kind in kinds]
        async with under_load(cluster, history, workloads):
            with _noting_stuck(history):
                warm_up = max(workload.warm_up_operations for workload in workloads)
                await cluster.until("the load", lambda: sum(op.outcome == OK for op in history.ops) > warm_up)
                async with _until_a_crash(cluster):
                    await (scenario(*cluster.groups) if scenario else _injure(cluster, history, plan))
                    if plan.retention:  # a run without a gap would say nothing of thinning
                        await cluster.until("a gap in each group's log", lambda: all(map(_was_thinned, cluster.groups)))
        with _noting_stuck(history):
            await _finish(workloads)
        verdicts = judge(history, workloads)
        # A group that is known to be broken may never settle, and its files are best left as they are.
        if not (history.incidents or cluster.crashes() or any(verdicts.values())):
            with _noting_stuck(history):
                for group in cluster.groups:
                    await group.until_level()
                    await group.stop(*group.members)
                    found = replicas(list(map(group.data_dir, group.members)), truncated=plan.retention)
                    verdicts.setdefault("replicas", []).extend(found)
        for address, status in cluster.crashes().items():
            history.incidents.append(Incident("crashes", f"{address} exited with status {status}"))
    return verdicts


def _was_thinned(group):
    """One broker is enough, since a wiped one may have missed the gaps."""
    return any((group.data_dir(member) / THINNED_FILE).exists() for member in group.members)


async def _finish(workloads):
    for first in (True, False):
        async with trio.open_nursery() as nursery:
            for workload in workloads:
                if workload.finishes_first == first:
                    nursery.start_soon(workload.finish)


def judge(history, workloads):
    return {
        f"{workload.name}: {checker.__name__.replace('_', ' ')}": list(checker(history.of(workload.name)))
        for workload in workloads
        for checker in workload.checkers
    }


@asynccontextmanager
async def under_load(cluster, history, workloads):
    async def load(workload):
        with _noting_stuck(history):
            await workload.run(clients)

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(cluster.connect_as(name)) for name in CLIENTS]
        cluster.workloads = {workload.name: workload for workload in workloads}
        for workload in workloads:
            await workload.prepare_early()
        await cluster.add_late_group()
        for workload in workloads:
            await workload.prepare()
        archiving = await stack.enter_async_context(background())
        for workload in workloads if cluster.truncates_log else ():
            await archiving.start(workload.archive)
        async with trio.open_nursery() as nursery:
            for workload in workloads:
                nursery.start_soon(load, workload)
            yield
            for workload in workloads:
                workload.stopping = True


async def _injure(cluster, history, plan):
    available = available_nemeses(plan.workloads, plan.retention, plan.groups)
    nemeses = [nemesis for name, nemesis in available.items() if {name, "mix"} & set(plan.nemeses)]
    if nemeses:
        until = trio.current_time() + (plan.duration_s or math.inf)
        faults = plan.faults or math.inf
        await run_rounds(cluster, history, nemeses, plan.seed, until=until, faults=faults, hold_s=plan.hold_s)
    else:
        await trio.sleep(plan.duration_s or 0)


@asynccontextmanager
async def _until_a_crash(cluster):
    """End the block early if a broker exits when it should not."""

    async def watch(scope):
        while not cluster.crashes():  # noqa: ASYNC110 - the processes come and go
            await trio.sleep(0.1)
        scope.cancel()

    async with background() as nursery:
        nursery.start_soon(watch, nursery.cancel_scope)
        yield


@contextmanager
def _noting_stuck(history):
    try:
        yield
    except* Stuck as group:
        while isinstance(group, ExceptionGroup):
            group = group.exceptions[0]
        history.incidents.append(Incident("recovery", str(group)))


def _write_up(plan, history, verdicts):
    summary = summarize(plan, history, verdicts)
    summary.save(plan.folder / "summary.json")
    write_report(plan.folder / "report.html", summary, history)
    for path in [*plan.folder.glob("switches.*")]:
        path.unlink()
    if summary.valid:
        for path in filter(Path.is_dir, [*plan.folder.glob("broker-*")]):
            shutil.rmtree(path)
    return summary
