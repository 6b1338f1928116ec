"""A gRPC consumer's place in a native consumer group, and the messages that it has been given."""

import math
import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import trio

from mqcluster.client.consumer.subscription import Subscription
from mqcluster.client.message import Message
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq_grpc.codes import InvalidReceiptHandle
from mqcluster.protocol.errors import Error, Unavailable
from mqcluster.protocol.groups import SQL, FilterSpec
from mqcluster.protocol.util.tasks import Alarm

MAX_HELD = 4096
_BETWEEN_EXPIRIES_S = 0.1


class MemberKey(NamedTuple):
    """What tells the members on one connection apart."""

    client_id: bytes
    native: NativeClient
    group: str
    topic: str
    filter: FilterSpec


@dataclass
class Held:
    """A message that the consumer has. It counts as failed if it is still here at `visible_at`."""

    message: Message
    visible_at: float
    is_pushed: bool
    attempt_id: str  # of the request that fetched it


class _ConsumerDied(Exception):
    """Leaving a subscription with an exception has the leader look for a message that kills its consumers."""


class Member:
    """It joins when `run` starts, and leaves when that ends."""

    def __init__(self, key: MemberKey) -> None:
        self.name = secrets.token_hex(8)  # the start of its receipt handles
        self.key = key
        self.used_at = trio.current_time()
        self.has_ended = False
        self._subscription: Subscription | None = None
        self._why_ended: Error = Unavailable("the consumer has left its group. Ask again.")
        self._joined_or_ended = trio.Event()
        self._running = trio.CancelScope()
        self._has_died = False
        self._receiving = trio.Lock()
        self._held: dict[str, Held] = {}  # by receipt handle
        self._numbers = count()
        self._expiry = Alarm()

    @property
    def is_idle(self) -> bool:
        return not self._held and not self._receiving.locked()

    def leave(self, *, died: bool) -> None:
        self._has_died = died
        self._running.cancel()

    async def run(self, joining: trio.CapacityLimiter) -> None:
        """Only so many members join at a time, or a crowd of them would hold up the broker's other work."""
        _, native, group, topic, (kind, text) = self.key
        tags, where = (None, text) if kind == SQL else (text, None)
        try:
            with suppress(_ConsumerDied):
                async with AsyncExitStack() as stack:
                    subscribing = native.client.subscribe(
                        topic, group=group, ordered="keyed", prefetch=MAX_HELD, lease=math.inf, tags=tags, where=where
                    )
                    async with joining:
                        self._subscription = await stack.enter_async_context(subscribing)
                    self._joined_or_ended.set()
                    with self._running:
                        await self._expire_forever()
                    self.has_ended = True
                    if self._has_died and self._held:
                        raise _ConsumerDied
        except* Error as errors:  # several, if the user's client is closed while the member has work
            if isinstance(first := errors.exceptions[0], Error):
                self._why_ended = first
        finally:
            self.has_ended = True
            self._joined_or_ended.set()

    async def _expire_forever(self) -> None:
        while True:
            await self._expiry.sleep_until(min([held.visible_at for held in self._held.values()], default=math.inf))
            now = trio.current_time()
            for handle in [handle for handle, held in self._held.items() if held.visible_at <= now]:
                self._held.pop(handle).message.retry("its invisible time ran out", delay=0)
            await trio.sleep(_BETWEEN_EXPIRIES_S)

    async def _joined(self) -> Subscription:
        await self._joined_or_ended.wait()
        if self._subscription is None or self.has_ended:
            raise type(self._why_ended)(*self._why_ended.args)
        return self._subscription

    async def receive(
        self, limit: int, wait_s: float, invisible_s: float, *, is_pushed: bool, attempt_id: str
    ) -> dict[str, Message]:
        """Return up to `limit` messages by their receipt handles, or none after `wait_s`."""
        deadline = trio.current_time() + wait_s
        subscription = await self._joined()
        if attempt_id:  # a client repeats it if the answer never reached it
            self.give_back([handle for handle, held in self._held.items() if held.attempt_id == attempt_id])
        with trio.move_on_at(deadline) as waiting_for_turn:
            await self._receiving.acquire()
        if waiting_for_turn.cancelled_caught:
            return {}
        try:
            messages = await subscription.receive(limit, wait=max(deadline - trio.current_time(), 0))
        except Error:
            self.leave(died=False)
            raise
        finally:
            self._receiving.release()
            self.used_at = trio.current_time()
        received = {f"{self.name} {next(self._numbers)}": message for message in messages}
        for handle, message in received.items():
            self._held[handle] = Held(message, self.used_at + invisible_s, is_pushed, attempt_id)
        if received:
            self._expiry.ring_by(self.used_at + invisible_s)
        return received

    def hide(self, handle: str, invisible_s: float) -> None:
        """Give a message a new invisible time, from now."""
        held = self.held(handle)
        held.visible_at = trio.current_time() + invisible_s
        self._expiry.ring_by(held.visible_at)

    def give_back(self, handles: Iterable[str]) -> None:
        """Let any member have messages that the consumer never saw."""
        for handle in handles:
            if (held := self._held.pop(handle, None)) is not None:
                held.message.release()

    def held(self, handle: str) -> Held:
        if self.has_ended or handle not in self._held:
            raise no_longer_held()
        return self._held[handle]

    def take(self, handle: str) -> Message:
        """Return a message that is about to be acknowledged or failed."""
        message = self.held(handle).message
        del self._held[handle]
        return message

    async def commit(self) -> None:
        await (await self._joined()).commit()


def no_longer_held() -> InvalidReceiptHandle:
    return InvalidReceiptHandle(
        "the consumer no longer has this message: it was acknowledged, its invisible time ran out, or it came on "
        "another connection. Unless it was acknowledged, it comes again."
    )
