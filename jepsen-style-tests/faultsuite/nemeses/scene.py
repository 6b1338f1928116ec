"""What a nemesis is, and what it is given.

A nemesis is an async generator of one step: it injects its fault, yields a description, and heals.
"""

import enum
from collections.abc import Callable
from contextlib import asynccontextmanager
from random import Random
from typing import NamedTuple

from faultsuite.group import Group


class Layer(enum.IntEnum):
    """Faults of different layers may overlap. They start in this order, and heal in the opposite one.

    DATA heals last of the brokers' faults, since that needs a working group.
    Having one such fault at a time keeps damage to a minority.
    """

    CLIENT = enum.auto()
    TOPIC = enum.auto()
    NAME_SERVER = enum.auto()
    DATA = enum.auto()
    CLOCK = enum.auto()
    DISK = enum.auto()
    NETWORK = enum.auto()
    PROCESS = enum.auto()


class Nemesis(NamedTuple):
    """One kind of fault. `inject` is a context manager, and the fault lasts for its block."""

    name: str
    layer: Layer
    inject: Callable
    alone: bool  # it stages a whole scenario, which other faults would spoil


def nemesis(layer, *, alone=False):
    return lambda steps: Nemesis(steps.__name__.replace("_", "-"), layer, asynccontextmanager(steps), alone)


class Scene(NamedTuple):
    """What a nemesis is given in one round, with ways to choose its victims."""

    group: Group  # the one that this round injures
    rng: Random
    leader: str  # when the round began
    layers: set[Layer]  # of the round's faults

    def shuffled(self, *, leader_first=None):
        """Return the brokers in a random order. By default the leader comes first half of the time."""
        others = [member for member in self.group.members if member != self.leader]
        self.rng.shuffle(others)
        first = self.rng.random() < 0.5 if leader_first is None else leader_first
        return [self.leader, *others] if first else [*others, self.leader]

    def minority(self):
        return self.shuffled()[: (len(self.group.members) - 1) // 2]

    def some(self):
        """Return one broker, a minority, a majority or all."""
        count = len(self.group.members)
        return self.shuffled()[: self.rng.choice([1, (count - 1) // 2, count // 2 + 1, count])]

    def switch(self, name, brokers, value=True):
        return self.group.switches.throw({(name, broker): value for broker in brokers})

    def names(self, nodes):
        short = [node.rpartition(":")[2] + (" (leader)" if node == self.leader else "") for node in nodes]
        return ", ".join(short)
