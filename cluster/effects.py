"""Passes the effects of applied entries to the parts of the broker that wait for them."""

from collections.abc import Callable
from typing import Any, TypeVar

from mqcluster.storage.effects import Effect, Effects

Kind = TypeVar("Kind", bound=Effect)


class EffectDispatcher:
    """The listeners to each type of effect. They are called in the order of the effects, and must not block."""

    def __init__(self) -> None:
        self._listeners: dict[type[Effect], list[Callable[[Any], None]]] = {}

    def on(self, kind: type[Kind], listener: Callable[[Kind], None]) -> None:
        self._listeners.setdefault(kind, []).append(listener)

    def dispatch(self, effects: Effects) -> None:
        for effect in effects:
            for listener in self._listeners.get(type(effect), ()):
                listener(effect)
