"""Passing replies from responders to callers. Nothing is stored: a reply waits in memory, or is dropped."""

from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import MIB, check_body_size
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.request_reply import AwaitReplies, ReplyHeader, ReplyPage, SendReply
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime

# Long enough for a caller to follow a failover. A caller that has gone holds a responder up for no longer.
_HOLD_S = 1.0
_POLL_S = 20.0
_HELD_BYTES = 128 * MIB
_HELD_BYTES_PER_CALLER = 16 * MIB
_REPLY_COST_BYTES = 512
_PAGE_BYTES = MIB
_PAGE_REPLIES = 256


@dataclass(eq=False)
class _Reply:
    """A reply that its caller does not have yet."""

    correlation_id: int
    error: str | None
    body: Buffer
    received: trio.Event = field(default_factory=trio.Event)
    awaited: bool = True  # by its responder
    sent_over: ConnectionContext | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.error or "") + _REPLY_COST_BYTES


@dataclass
class _Mailbox:
    """It lasts while its caller is connected, or a responder waits for that caller."""

    connection: ConnectionContext | None = None
    polls: int = 0
    size_bytes: int = 0
    replies: dict[_Reply, None] = field(default_factory=dict)
    changed: Signal = field(default_factory=Signal)


class ReplyMailboxes:
    """A mailbox for each caller. When the term ends, the responders that still wait send their replies again."""

    def __init__(self, time: GroupTime, hooks: DisconnectHooks, max_body_bytes: int) -> None:
        self._time = time
        self._hooks = hooks
        self._max_body_bytes = max_body_bytes
        self._mailboxes: dict[str, _Mailbox] = {}
        self._callers: dict[ConnectionContext, str] = {}
        self._held_bytes = 0

    @handles(SendReply)
    async def pass_on(self, request: SendReply, exchange: Exchange) -> Done:
        """Wait a while for the caller to have it, so that a responder repeats a reply that a failover has cut off."""
        caller = request.caller
        body: Buffer = exchange.blob
        error = request.error
        try:
            check_body_size(len(body), self._max_body_bytes)
        except LimitExceeded as refusal:  # the caller hears of it now, instead of waiting out its deadline
            body = b""
            error = str(refusal)
        mailbox = self._mailboxes.get(caller) or _Mailbox()
        if self._held_bytes >= _HELD_BYTES or mailbox.size_bytes >= _HELD_BYTES_PER_CALLER:
            raise LimitExceeded("too many replies are waiting for their callers. Send this one again shortly.")
        self._mailboxes[caller] = mailbox
        # A short body is copied, or it would keep all that was read with it.
        reply = _Reply(request.correlation_id, error, bytes(body) if len(body) < _PAGE_BYTES else body)
        mailbox.replies[reply] = None
        mailbox.size_bytes += reply.size_bytes
        self._held_bytes += reply.size_bytes
        mailbox.changed.fire()
        try:
            with trio.move_on_after(_HOLD_S):
                await reply.received.wait()
        finally:
            reply.awaited = False
            if mailbox.connection is None and reply in mailbox.replies:
                self._remove(caller, [reply])
        return Done()

    @handles(AwaitReplies)
    async def collect(self, request: AwaitReplies, exchange: Exchange) -> ReplyPage:
        began_ms = self._time.real_ms(self._time.earliest_ms())
        if not request.wait:
            return ReplyPage(began_ms, began_ms, ())
        caller = request.caller
        connection = exchange.connection
        mailbox = self._attach(connection, caller)
        # A caller asks again only once it has the last page, unless a lost connection made it.
        received = [reply for reply in mailbox.replies if reply.sent_over is connection]
        for reply in received:
            reply.received.set()
        self._remove(caller, received)
        mailbox.polls = poll = mailbox.polls + 1
        mailbox.changed.fire()
        with trio.move_on_after(_POLL_S):
            while mailbox.polls == poll and not mailbox.replies:
                await mailbox.changed.wait()
        async with connection.reading():
            page = _page(mailbox) if mailbox.polls == poll else []
            for reply in page:
                reply.sent_over = connection
        exchange.reply_blob = page[0].body if len(page) == 1 else b"".join([reply.body for reply in page])
        headers = tuple(ReplyHeader(reply.correlation_id, reply.error, len(reply.body)) for reply in page)
        return ReplyPage(began_ms, self._time.real_ms(self._time.earliest_ms()), headers)

    def _attach(self, connection: ConnectionContext, caller: str) -> _Mailbox:
        if self._callers.get(connection) != caller:
            self._detach(connection)
            self._callers[connection] = caller
            self._hooks.add(connection, self, partial(self._detach, connection))
        mailbox = self._mailboxes.get(caller) or self._mailboxes.setdefault(caller, _Mailbox())
        mailbox.connection = connection
        return mailbox

    def _detach(self, connection: ConnectionContext) -> None:
        caller = self._callers.pop(connection, None)
        if caller in self._mailboxes and (mailbox := self._mailboxes[caller]).connection is connection:
            mailbox.connection = None
            self._remove(caller, [reply for reply in mailbox.replies if not reply.awaited])

    def _remove(self, caller: str, replies: list[_Reply]) -> None:
        mailbox = self._mailboxes[caller]
        for reply in replies:
            del mailbox.replies[reply]
            mailbox.size_bytes -= reply.size_bytes
            self._held_bytes -= reply.size_bytes
        if mailbox.connection is None and not mailbox.replies:
            del self._mailboxes[caller]


def _page(mailbox: _Mailbox) -> list[_Reply]:
    page: list[_Reply] = []
    size_bytes = 0
    for reply in mailbox.replies:
        if size_bytes >= _PAGE_BYTES or len(page) >= _PAGE_REPLIES:
            break
        page.append(reply)
        size_bytes += reply.size_bytes
    return page
