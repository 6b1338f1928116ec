"""What a breakage is."""

from collections.abc import Callable
from typing import NamedTuple


class Breakage(NamedTuple):
    """A way to break the product on purpose, and a run that must catch it."""

    patch: Callable  # a module-level function, which each broker calls before it starts
    nemesis: str
    caught_by: str  # a checker
    faults: int = 1  # how many it takes to be sure
    also_caught_by: tuple[str, ...] = ()
    in_clients: bool = (
        False  # the suite's own process calls `patch` instead, and runs inside the context that it returns
    )

    @property
    def target(self):
        return f"{self.patch.__module__}:{self.patch.__name__}"

    @property
    def name(self):
        return self.patch.__name__.replace("_", "-")
