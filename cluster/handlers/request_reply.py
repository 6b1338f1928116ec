"""Passing replies from responders to callers. Nothing is stored: a reply waits in memory, or is dropped."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import trio

from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles, handles_at_once
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import KIB, MIB, check_body_size
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.request_reply import AwaitReplies, ReplyHeader, ReplyPage, SendReply
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime

# Long enough for a caller to follow a failover. A caller that has gone holds a responder up for no longer.
_HOLD_S = 1.0
_POLL_S = 20.0
_HELD_BYTES = 128 * MIB
_HELD_BYTES_PER_CALLER = 16 * MIB
_REPLY_COST_BYTES = KIB
_PAGE_BYTES = MIB
_PAGE_REPLIES = 256


@dataclass(eq=False)
class _Reply:
    """A reply that its caller does not have yet."""

    caller: str
    correlation_id: int
    error: str | None
    body: Buffer
    awaited_until: float  # by its responder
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
        self._responders: OrderedDict[_Reply, Exchange] = OrderedDict()  # those that wait, oldest first
        self._responder_waits = Signal()

    @handles_at_once(SendReply)
    def pass_on(self, request: SendReply, exchange: Exchange) -> None:
        """The responder is answered once the caller has it, so that it repeats a reply that a failover has cut off."""
        caller = request.caller
        body: Buffer = exchange.take_blob()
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
        body = bytes(body) if len(body) < _PAGE_BYTES else body
        reply = _Reply(caller, request.correlation_id, error, body, trio.current_time() + _HOLD_S)
        mailbox.replies[reply] = None
        mailbox.size_bytes += reply.size_bytes
        self._held_bytes += reply.size_bytes
        mailbox.changed.fire()
        self._responders[reply] = exchange
        self._responder_waits.fire()

    async def release_responders(self) -> None:
        """The leader's duty: answer those that have waited long enough. A reply whose caller has gone is dropped."""
        while True:
            if not self._responders:
                await self._responder_waits.wait()
                continue
            await trio.sleep_until(next(iter(self._responders)).awaited_until)
            for reply in list(islice(self._responders, _PAGE_REPLIES)):
                if reply.awaited_until <= trio.current_time():
                    self._answer_responder(reply)
                    if self._mailboxes[reply.caller].connection is None:
                        self._remove(reply.caller, [reply])

    def _answer_responder(self, reply: _Reply) -> None:
        if (exchange := self._responders.pop(reply, None)) is not None:
            exchange.reply(Done())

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
            self._answer_responder(reply)
        self._remove(caller, received)
        mailbox.polls = poll = mailbox.polls + 1
        mailbox.changed.fire()
        with trio.move_on_after(_POLL_S):
            while mailbox.polls == poll and not mailbox.replies:
                await mailbox.changed.wait()
        async with connection.reading:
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
            self._remove(caller, [reply for reply in mailbox.replies if reply not in self._responders])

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
