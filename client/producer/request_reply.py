"""Request-reply. A request is a message that names its caller and its deadline; the reply bypasses the log."""

import inspect
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.client.message import REQUEST_PROPERTY, Message, describe_error
from mqcluster.client.producer.records import Body, to_body
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.errors import Error, LimitExceeded, RequestFailed, UnknownOutcome
from mqcluster.protocol.limits import MAX_ERROR_CHARS
from mqcluster.protocol.requests.request_reply import AwaitReplies, ReplyPage, SendReply
from mqcluster.protocol.util.clock import current_clock

logger = logging.getLogger("mqcluster.client")

_NO_ROOM_PAUSE_S = 0.1

Responder = Callable[[Message], Awaitable[Body | None] | Body | None]


class Reply(bytes):
    """What the responder returned. Like a message, it has a `body`."""

    @property
    def body(self) -> bytes:
        return bytes(self)


@dataclass
class Expected:
    """A reply that a task is waiting for."""

    label: str  # goes in the request
    arrived: trio.Event = field(default_factory=trio.Event)
    error: str | None = None
    body: bytes = b""

    async def wait(self, topic: str, deadline: float) -> Reply:
        with trio.move_on_at(deadline):
            await self.arrived.wait()
        if not self.arrived.is_set():
            raise UnknownOutcome(
                f"no reply came before the deadline, so the request may or may not have been handled. "
                f"Check that a responder is running on topic {topic!r}, or allow more time."
            )
        if self.error is not None:
            raise RequestFailed(f"the responder failed: {self.error}")
        return Reply(self.body)


class ReplyMailbox:
    """A client's replies from one broker group. It polls for them from its first request on."""

    def __init__(self, group: BrokerGroup, user: str) -> None:
        self._clock = current_clock()
        # Responders see this name. The broker lets only the user at its start collect the replies.
        self._caller = f"{user}/{secrets.token_hex(8)}"
        self._group = group
        self._expected: dict[int, Expected] = {}
        self.started = False

    async def start(self, deadline: float) -> None:
        asked_at = self._clock.monotonic()
        page = await self._group.call(AwaitReplies(self._caller, wait=False), deadline=deadline)
        self._group.time.observe(asked_at, page.began_ms, page.ended_ms)
        if not self.started:
            self.started = True
            self._poll()

    @contextmanager
    def expect(self, deadline: float) -> Iterator[Expected]:
        correlation_id = secrets.randbits(63)  # so only those who can read a request can answer it
        deadline_ms = self._group.time.now_ms() + min(deadline - trio.current_time(), 1e9) * 1000
        self._expected[correlation_id] = Expected(f"{self._caller} {correlation_id} {int(deadline_ms)}")
        try:
            yield self._expected[correlation_id]
        finally:
            del self._expected[correlation_id]

    def _poll(self) -> None:
        done = partial(self._receive, self._clock.monotonic())
        self._group.submit(Call(AwaitReplies(self._caller, wait=True), b"", math.inf, done))

    def _receive(self, asked_at: float, result: ReplyPage | Error, blob: memoryview) -> None:
        if isinstance(result, Error):
            self.started = False  # so the next request starts again
            return
        self._group.time.observe(asked_at, result.began_ms, result.ended_ms)
        start = 0
        for correlation_id, error, size_bytes in result.replies:
            expected = self._expected.get(correlation_id)
            if expected is not None and not expected.arrived.is_set():
                expected.error = error
                expected.body = bytes(blob[start : start + size_bytes])
                expected.arrived.set()
            start += size_bytes
        self._poll()


async def answer_request(cluster: Cluster, responder: Responder, message: Message) -> None:
    """Run the responder on a request, and send the caller what it returns or raises."""
    group = cluster.groups[message.broker_group]
    try:
        caller, correlation, deadline_text = message.all_properties[REQUEST_PROPERTY].split(" ")
        correlation_id = int(correlation) % 2**63
        deadline_ms = int(deadline_text) % 2**63
    except (KeyError, ValueError):
        logger.warning("message %s is not a request, so nobody waits for a reply; skipping it", message.id)
        return
    left_s = (deadline_ms - group.time.now_ms()) / 1000
    if left_s <= 0:
        return
    deadline = trio.current_time() + left_s
    body = b""
    error = None
    try:
        result = responder(message)
        if inspect.isawaitable(result):
            result = await result
        body = b"" if result is None else to_body(result)
    except Exception as failure:
        logger.warning("the responder failed on %s", message.id, exc_info=True)
        error = describe_error(failure)[:MAX_ERROR_CHARS].encode(errors="replace").decode()
    while trio.current_time() < deadline:
        try:
            await group.call(SendReply(caller, correlation_id, error), deadline=deadline, blob=body)
        except LimitExceeded:
            await trio.sleep(_NO_ROOM_PAUSE_S)
        except Error:  # the caller's deadline has passed, and a retry would help nobody
            return
        else:
            return
