"""What a case is, and how the cases are found."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import mqcluster
from benchmarks.bench import Bench
from benchmarks.stress import cases
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses


class Scene(NamedTuple):
    """What a case works with. The brokers have a leader, and the bystander is already sending."""

    bench: Bench
    group: LocalGroup
    client: mqcluster.Client


class Case(NamedTuple):
    """One hard thing to do to a group. `run(scene)` raises if its own result is wrong, and may return a remark."""

    name: str
    title: str
    run: Callable
    brokers: Callable
    excused: tuple[type[mqcluster.Error], ...]


def default_brokers(bench, root):
    return LocalGroup(root, free_addresses(3))


def case(title, *, brokers=default_brokers, excused=()):
    """Make a case of `async def name(scene)`.

    `brokers(bench, root)` gives a context manager that starts the group. `excused` are the errors with which the
    group may rightly refuse the bystander. The wait for such a refusal still counts.
    """
    return lambda run: Case(run.__name__.replace("_", "-"), title, run, brokers, excused)


def find_cases():
    """Return the cases of each module in `cases`, by the module's name."""
    found = {}
    for entry in pkgutil.iter_modules(cases.__path__):
        module = importlib.import_module(f"{cases.__name__}.{entry.name}")
        found[entry.name.replace("_", "-")] = [value for value in vars(module).values() if isinstance(value, Case)]
    return found
