"""Passing the leader's back-checks on to the producers that are connected to a gateway."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import trio

from mqcluster.client.message import Message
from mqcluster.client.producer.back_check import answer_checks
from mqcluster.client.producer.transactions import Decision
from mqcluster.gateway.rocketmq.native_client import TIMEOUT_S, NativeClient
from mqcluster.protocol.errors import Error

MAX_PRODUCER_GROUPS = 1024  # of one connection

ProducerT = TypeVar("ProducerT")


@dataclass
class _ProducerGroup(Generic[ProducerT]):
    """The connected producers of one producer group, and the task that answers its checks."""

    producers: list[ProducerT] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class CheckedProducers(Generic[ProducerT]):
    """Answers a producer group's back-checks while one of its producers is connected, by asking them in turn."""

    def __init__(self, ask: Callable[[NativeClient, str, ProducerT, Message], Awaitable[Decision | None]]) -> None:
        """`ask` puts a check to one of a group's producers. It returns None if that hangs up first."""
        self._ask = ask
        self._groups: dict[tuple[NativeClient, str], _ProducerGroup[ProducerT]] = {}

    def add(self, native: NativeClient, group: str, producer: ProducerT) -> None:
        if (key := (native, group)) not in self._groups:
            self._groups[key] = _ProducerGroup()
            native.nursery.start_soon(self._answer_checks, native, group, self._groups[key])
        self._groups[key].producers.append(producer)

    def remove(self, native: NativeClient, group: str, producer: ProducerT) -> None:
        key = (native, group)
        self._groups[key].producers.remove(producer)
        if not self._groups[key].producers:
            self._groups.pop(key).scope.cancel()

    async def _answer_checks(self, native: NativeClient, group: str, connected: _ProducerGroup[ProducerT]) -> None:
        with connected.scope:
            while True:
                try:
                    check = partial(self._check, native, group, connected.producers)
                    await answer_checks(native.cluster, native.deciders, group, check)
                except* Error:  # the user may be given the right later
                    await trio.sleep(TIMEOUT_S)

    async def _check(self, native: NativeClient, group: str, producers: list[ProducerT], message: Message) -> Decision:
        while True:
            await trio.lowlevel.checkpoint()
            producers.append(producers.pop(0))
            if (decision := await self._ask(native, group, producers[-1], message)) is not None:
                return decision
