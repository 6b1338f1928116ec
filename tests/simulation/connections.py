"""Connections to the real sessions of simulated brokers, and a client that repeats its requests across leaders."""

from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import NonCallableMock

import trio
from simulation.checker import Violation

from mqcluster.cluster.auth.users import PEER
from mqcluster.cluster.server.listener import AuthenticatedConnection, LatestConnections
from mqcluster.cluster.server.session import Session
from mqcluster.protocol import feature_levels
from mqcluster.protocol.errors import (
    ConnectionLost,
    Deposed,
    DiskFull,
    Error,
    NotLeader,
    OutOfSequence,
    ProtocolError,
    Unavailable,
)
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.frames import MAX_FRAME_BYTES, PREAMBLE, FrameDecoder, frame_prefix
from mqcluster.protocol.net.handshake import CLIENT
from mqcluster.protocol.replies import read_reply_head
from mqcluster.protocol.requests.sessions import Abandon
from mqcluster.protocol.schema import to_plain
from mqcluster.protocol.util.tasks import Signal

IN_SESSION = ContextVar("in_session", default=False)  # false in a duty

_NO_SOCKET = NonCallableMock(setblocking=bool, setsockopt=lambda *option: None)
_WORTH_REPEATING = (ConnectionLost, Deposed, DiskFull, NotLeader, OutOfSequence, Unavailable)
_PATIENCE_S = 0.4


def _new_decoder():
    decoder = FrameDecoder()
    decoder.limit_bytes = MAX_FRAME_BYTES
    decoder.feed(PREAMBLE)
    return decoder


class MemoryEnd(Connection):
    """One end of a connection that has no socket. Frames are encoded and decoded as on one."""

    def __init__(self):
        super().__init__(_NO_SOCKET)
        self.feature_level = feature_levels.FEATURE_LEVEL
        self.decoder = _new_decoder()
        self._arrived = Signal()

    def host_answers(self):
        return not self.closed

    def arrive(self, data):
        self.decoder.feed(data)
        self._arrived.fire()

    async def handle_frames(self, handle):
        while not self.closed:
            if not handle():
                return
            await self._arrived.wait()
        raise ConnectionLost("the connection was closed")

    def close(self, why):
        self.closed = True
        self._arrived.fire()


class BrokerEnd(MemoryEnd):
    """The end that a real session serves."""

    def __init__(self, broker, server, user):
        super().__init__()
        self.broker = broker
        authenticated = AuthenticatedConnection(self, "memory", CLIENT, user, LatestConnections(), server.supervisor)
        self._session = Session(server, authenticated)

    async def serve(self):
        IN_SESSION.set(True)
        try:
            await self._session.serve()
        except* ConnectionLost:
            pass


class MemoryConnection(BrokerEnd):
    """A connection whose requests a workload makes itself. They and their replies arrive at once."""

    def __init__(self, broker, server, user):
        super().__init__(broker, server, user)
        self._replies = _new_decoder()
        self._request_ids = count(1)
        self._waiting = {}  # by request id, what to call with its reply

    def request(self, request, blob, on_reply):
        """Have `on_reply` called with the result or the error, and the blob. Return the request's id."""
        request_id = next(self._request_ids)
        if on_reply is not None:
            self._waiting[request_id] = on_reply
        self.arrive(frame_prefix((request_id, *to_plain(request)), len(blob)) + blob)
        return request_id

    def abandon(self, request_id):
        if self._waiting.pop(request_id, None):
            self.request(Abandon(request_id), b"", None)

    # What the session calls

    def write(self, data):
        try:
            self._replies.feed(bytes(data))
        except ProtocolError as error:
            raise Violation(f"a reply fits in a frame: {error}") from None
        frames, self._replies.frames = self._replies.frames, deque()
        for head, blob in frames:
            if head:  # else it is a heartbeat
                request_id, result = read_reply_head(head)
                if on_reply := self._waiting.pop(request_id, None):
                    on_reply(result, blob)

    def close(self, why):
        super().close(why)
        while self._waiting:
            self._waiting.popitem()[1](ConnectionLost(why), b"")


class Answer(NamedTuple):
    """A reply, checked against its declaration."""

    reply: Any
    blob: memoryview
    term: int  # of the leader that gave it


class Client:
    """Asks any broker that thinks that it leads, unless it has heard from a later leader. Some replies get lost."""

    def __init__(self, world, lost_replies=0.05, user=PEER):
        self._user = user
        self._world = world
        self._lost_replies = lost_replies
        self._connections = {}
        self._term = 0

    async def ask(self, request, blob=b""):
        return (await self.exchange(request, blob)).reply

    async def exchange(self, request, blob=b""):
        """Repeat a request until it has an `Answer`, or raise its refusal."""
        rng = self._world.rng
        while True:
            leaders = [each for each in self._world.leaders() if each.replica.engine.term >= self._term]
            if leaders:
                with suppress(*_WORTH_REPEATING), trio.move_on_after(_PATIENCE_S):
                    answer = await self._try(rng.choice(leaders), request, blob)
                    if rng.random() >= self._lost_replies:
                        return answer
            await trio.sleep(rng.random() * 0.2)

    async def _try(self, broker, request, blob):
        connection = self._connections.get(broker)
        if connection is None or connection.closed:
            connection = self._connections[broker] = broker.connect(self._user)
        answered = trio.Event()
        answers = []

        def on_reply(result, reply_blob):
            answers.append(Answer(result, reply_blob, broker.node.replica.engine.term))
            answered.set()

        request_id = connection.request(request, blob, on_reply)
        try:
            await answered.wait()
        finally:
            connection.abandon(request_id)
        (answer,) = answers
        if isinstance(answer.reply, Error):
            raise answer.reply
        self._term = max(self._term, answer.term)
        return answer._replace(reply=request.read_reply(answer.reply))

    def disconnect(self):
        while self._connections:
            self._connections.popitem()[1].close("the client has gone")
