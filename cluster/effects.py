"""Passes the effects of applied entries to the parts of the broker that wait for them."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from mqcluster.protocol.util.supervisor import Backoff, Part, Supervisor
from mqcluster.protocol.util.tasks import Signal
from mqcluster.storage.effects import Effect, Effects

Kind = TypeVar("Kind", bound=Effect)

_MOST_FAILED = 1000  # past this, the oldest is not tried again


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


class SupervisedEffects(EffectDispatcher):
    """A broker's dispatcher. A listener that fails gets its effect again later, so it may get effects out of order.

    The state is complete before any listener is called, so such a failure is no reason to stop applying.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._failed: deque[tuple[Callable[[Any], None], Effect]] = deque(maxlen=_MOST_FAILED)
        self._one_failed = Signal()

    def dispatch(self, effects: Effects) -> None:
        for effect in effects:
            for listener in self._listeners.get(type(effect), ()):
                try:
                    listener(effect)
                except Exception as raised:  # noqa: BLE001 - `absorb` passes on what it must
                    self._note_failure(listener, effect, raised)

    async def retry_failed(self) -> None:
        backoff = Backoff()
        while True:
            while not self._failed:
                await self._one_failed.wait()
            await backoff.pause()
            for _ in range(len(self._failed)):
                listener, effect = self._failed.popleft()
                try:
                    listener(effect)
                except Exception as raised:  # noqa: BLE001 - `absorb` passes on what it must
                    self._note_failure(listener, effect, raised)

    def _note_failure(self, listener: Callable[[Any], None], effect: Effect, raised: Exception) -> None:
        self._supervisor.absorb(Part.EFFECT, f"acting on {type(effect).__name__}", raised)
        self._failed.append((listener, effect))
        self._one_failed.fire()
