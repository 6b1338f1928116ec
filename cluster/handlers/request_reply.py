"""Passing replies from responders to callers. Nothing is stored: a reply waits in memory, or is dropped."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.protocol.errors import LimitExceeded, NotLeader, ProtocolError
from mqcluster.protocol.groups import MAX_ERROR_CHARS
from mqcluster.protocol.limits import MIB, check_body_size
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.node import Node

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
    correlation_id: int
    error: str | None
    body: bytes
    received: trio.Event = field(default_factory=trio.Event)
    awaited: bool = True  # by its responder
    sent_over: Hashable = None  # the connection and the term

    @property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.error or "") + _REPLY_COST_BYTES


@dataclass
class _Mailbox:
    """It lasts while its caller is connected, or a responder waits for that caller."""

    line: ConnectionContext | None = None
    polls: int = 0
    size_bytes: int = 0
    replies: dict[_Reply, None] = field(default_factory=dict)
    changed: Signal = field(default_factory=Signal)


class ReplyMailboxes:
    def __init__(self, node: Node, max_body_bytes: int) -> None:
        self._node, self._max_body_bytes = node, max_body_bytes
        self._mailboxes: dict[str, _Mailbox] = {}
        self._callers: dict[ConnectionContext, str] = {}
        self._held_bytes = 0

    async def pass_on(self, body: memoryview, caller: str, correlation_id: int, error: str | None) -> None:
        """Wait a while for the caller to have it, so that a responder repeats a reply that a failover has cut off."""
        try:
            check_body_size(len(body), self._max_body_bytes)
        except LimitExceeded as refusal:  # the caller hears of it now, instead of waiting out its deadline
            body, error = body[:0], str(refusal)
        if len(error or "") > MAX_ERROR_CHARS:
            raise ProtocolError("a reply's error is too long")
        mailbox = self._mailboxes.get(caller) or _Mailbox()
        if self._held_bytes >= _HELD_BYTES or mailbox.size_bytes >= _HELD_BYTES_PER_CALLER:
            raise LimitExceeded("too many replies are waiting for their callers. Send this one again shortly.")
        self._mailboxes[caller], reply = mailbox, _Reply(correlation_id, error, bytes(body))
        mailbox.replies[reply] = None
        mailbox.size_bytes += reply.size_bytes
        self._held_bytes += reply.size_bytes
        mailbox.changed.fire()
        try:
            with trio.move_on_after(_HOLD_S):
                await reply.received.wait()
        finally:
            reply.awaited = False
            if mailbox.line is None and reply in mailbox.replies:
                self._remove(caller, [reply])
        if not (reply.received.is_set() or self._node.leading):
            raise NotLeader("this broker has lost the lead")

    async def collect(self, line: ConnectionContext, caller: str, wait: bool) -> WithBlob:
        """Return the group's time when the call began and ended and, if it is to wait, the replies that have come."""
        began_ms = self._node.real_ms(self._node.earliest_ms())
        if not wait:
            return WithBlob((began_ms, began_ms, ()), b"")
        mailbox, way = self._attach(line, caller), (line, self._node.replica.engine.term)
        # A caller asks again only once it has the last page, unless an election or a lost connection made it.
        received = [reply for reply in mailbox.replies if reply.sent_over == way]
        for reply in received:
            reply.received.set()
        self._remove(caller, received)
        mailbox.polls = poll = mailbox.polls + 1
        mailbox.changed.fire()
        with trio.move_on_after(_POLL_S):
            while mailbox.polls == poll and not mailbox.replies:
                await mailbox.changed.wait()
        async with line.turn_to_read():
            page = _page(mailbox) if mailbox.polls == poll else []
            headers: list[Any] = []
            for reply in page:
                reply.sent_over = way
                headers.append((reply.correlation_id, reply.error, len(reply.body)))
            return WithBlob(
                (began_ms, self._node.real_ms(self._node.earliest_ms()), headers),
                b"".join([reply.body for reply in page]),
            )

    def _attach(self, line: ConnectionContext, caller: str) -> _Mailbox:
        if self._callers.get(line) != caller:
            self._detach(line)
            self._callers[line] = caller
            line.on_close[self] = partial(self._detach, line)
        mailbox = self._mailboxes.get(caller) or self._mailboxes.setdefault(caller, _Mailbox())
        mailbox.line = line
        return mailbox

    def _detach(self, line: ConnectionContext) -> None:
        caller = self._callers.pop(line, None)
        if caller in self._mailboxes and (mailbox := self._mailboxes[caller]).line is line:
            mailbox.line = None
            self._remove(caller, [reply for reply in mailbox.replies if not reply.awaited])

    def _remove(self, caller: str, replies: list[_Reply]) -> None:
        mailbox = self._mailboxes[caller]
        for reply in replies:
            del mailbox.replies[reply]
            mailbox.size_bytes -= reply.size_bytes
            self._held_bytes -= reply.size_bytes
        if mailbox.line is None and not mailbox.replies:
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
