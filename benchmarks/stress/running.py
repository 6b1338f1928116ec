"""Running one case on a fresh group, beside the bystander."""

import traceback
from collections import Counter
from contextlib import contextmanager

import click
import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.stress.bystander import TOPIC, bystander
from benchmarks.stress.case import Scene
from benchmarks.stress.outcome import Outcome
from benchmarks.stress.tools import caught_up

_GIVE_UP_S = 240
_SETTLING_S = 30
# Some of a case's cost comes after its last reply: the checkpoint, and the look-up index.
_AFTERMATH_S = 1.5
_FAULT_CHARS = 200
_LOG_CHARS = 1500
_SIGN_OF_A_BUG = "the rest of the server goes on"


def run_case(bench, case):
    outcome = Outcome()
    with bench.scratch() as root, case.brokers(bench, root) as group:
        with _noting_faults(outcome):
            trio.run(_watch, bench, group, case, outcome)
        for address, process in group.processes.items():
            if process.poll() is not None:
                outcome.faults.append(group.describe_end(address))
        _read_logs(root, outcome)
        group.kill(*group.processes)
    return outcome


def _read_logs(root, outcome):
    """A broker outlives a bug in a handler or a duty, so only its log shows one."""
    logs = {path.name: path.read_text(errors="replace") for path in sorted(root.glob("*.log"))}
    outcome.faults += [f"{name} reports a bug" for name, text in logs.items() if _SIGN_OF_A_BUG in text]
    if outcome.faults or outcome.elections:
        for name, text in logs.items():
            click.echo(f"{name} ends:\n{text[-_LOG_CHARS:]}", err=True)


async def _watch(bench, group, case, outcome):
    async with mqcluster.connect(group.servers) as observer:
        first_term = await _settled_term(observer, group)
        async with bystander(group.servers) as outcome.sends:
            start = trio.current_time()
            with _noting_faults(outcome), trio.fail_after(_GIVE_UP_S * max(1, bench.scale)):
                async with mqcluster.connect(group.servers) as client:
                    outcome.remark = await case.run(Scene(bench, group, client))
            outcome.took_s = trio.current_time() - start
            await _settled_term(observer, group)
            await trio.sleep(bench.seconds(_AFTERMATH_S))
        outcome.elections = await _settled_term(observer, group) - first_term
        await _check_bystander(observer, case, outcome.sends)


async def _settled_term(client, group):
    with trio.fail_after(_SETTLING_S):
        return (await caught_up(client, len(group.addresses))).term


async def _check_bystander(client, case, sends):
    errors = Counter(send.error for send in sends)
    acknowledged = errors.pop(None, 0) + 1  # one came before the schedule
    for excused in case.excused:
        del errors[excused.__name__]
    expect("the bystander's errors", dict(errors), {})
    expect("the bystander's stored messages", sum((await client.admin.topic(TOPIC)).end_offsets), acknowledged)


@contextmanager
def _noting_faults(outcome):
    try:
        yield
    except Exception as error:  # noqa: BLE001 - reported, and the other figures are still worth having
        click.echo(traceback.format_exc(), err=True)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        outcome.faults.append(" ".join(f"{type(error).__name__}: {error}".split())[:_FAULT_CHARS])
