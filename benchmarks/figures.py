"""Rows, the figures that they compare, and the targets that they are judged by."""

import statistics
from typing import NamedTuple


class Measurement(NamedTuple):
    """A function of (bench, *arguments) that returns {key: a sample, or a list of them}.

    It is named as "module:function" under `benchmarks`, so a peer's client is imported only if it is measured.
    """

    function: str
    arguments: tuple = ()

    def __str__(self):
        return " ".join((self.function, *map(str, self.arguments)))


class Figure(NamedTuple):
    """One of the numbers that a measurement gives."""

    measurement: Measurement
    key: str | None = None  # None: the keys are ways to do one job, and the best is taken
    label: str = ""


def figure(function, *arguments, key=None, label=""):
    return Figure(Measurement(function, arguments), key, label)


class Target(NamedTuple):
    """A bound on our figure: `times` the reference, `plus` an amount in the row's unit."""

    times: float = 0
    plus: float = 0


class Row(NamedTuple):
    """One line of the results: our figure, the one that it is compared with, and its targets."""

    name: str
    title: str
    unit: str  # more is better if it ends in "/s", and otherwise less is
    ours: Figure | None
    reference: Figure | None = None
    floor: Target | None = None
    goal: Target | None = None

    @property
    def more_is_better(self):
        return self.unit.endswith("/s")


class Summary(NamedTuple):
    """The median and the range of a figure's samples."""

    key: str
    median: float
    low: float
    high: float


def summarise(row, figure, samples):
    """Return the figure's median and range, or None if it was not measured."""
    by_key = samples.get(figure.measurement) if figure else None
    if not by_key:
        return None
    best = max if row.more_is_better else min
    key = figure.key or best(by_key, key=lambda key: statistics.median(by_key[key]))
    return Summary(key, statistics.median(by_key[key]), min(by_key[key]), max(by_key[key]))


def verdict(row, ours, reference):
    targets = [target for target in (row.floor, row.goal) if target]
    if not targets:
        return ""
    if ours is None or (reference is None and any(target.times for target in targets)):
        return "not measured"

    def meets(target):
        bound = target.plus + (target.times * reference.median if target.times else 0)
        return ours.median >= bound if row.more_is_better else ours.median <= bound

    if row.floor and not meets(row.floor):
        return "MISSES FLOOR"
    if row.goal and meets(row.goal):
        return "meets goal"
    return "meets floor" if row.floor else "short of goal"
