"""A client's requests to one broker group, which go to whichever broker leads.

The client stays connected to every broker, and each tells it when it starts or stops leading. So a failover
needs no search and no timeout: open requests move as soon as the new leader speaks.
"""

import logging
import math
from collections.abc import Callable, Collection
from itertools import count
from typing import Any

import trio

from mqcluster.client.routing import outage
from mqcluster.client.routing.calls import Call
from mqcluster.client.routing.group_time import GroupTime
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import (
    AccessDenied,
    ConnectionLost,
    Deposed,
    Error,
    GroupReplaced,
    NotLeader,
    ProtocolError,
    Refused,
    SendAgain,
    Slowed,
    Unavailable,
    UnknownOutcome,
)
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.heartbeats import is_doubtful
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.requests.base import Done, ReplyT, Request
from mqcluster.protocol.requests.sessions import Abandon
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.protocol.views import View

logger = logging.getLogger("mqcluster.client")

_NO_BLOB = memoryview(b"")
# A deadline that is noticed this late passed while the program blocked its thread. Its answer may be waiting.
_BLOCKED_S = 1.0
# No deadline passes for this long after the leader has said that it slows this client. It says so each second.
SLOWED_GRACE_S = 10.0


class Link:
    """The connection to one broker or name server."""

    def __init__(self, address: str, *, is_bootstrap: bool) -> None:
        self.address = address
        self.is_bootstrap = is_bootstrap  # the program gave this address, so it is never forgotten
        self.group: BrokerGroup | None = None
        self.connection: Connection | None = None
        self.connections = 0  # how many it has had
        self.view: View | None = None
        self.directory: tuple[Listing, ...] = ()  # a name server's is kept while it is down
        self.tried = False  # an attempt to connect has ended, well or badly
        self.fell_silent = False  # that was logged, and it has not answered since
        self.problem: Error = ConnectionLost("no answer")
        self.scope = trio.CancelScope()
        self.pause = trio.CancelScope()  # between two attempts to connect

    def is_spare(self) -> bool:
        """Tell whether this is a follower, of a group whose leader is answering."""
        leader = self.group.leader if self.group else None
        if leader is None or leader is self or leader.connection is None:
            return False
        return not is_doubtful(leader.connection)


def describe_problems(links: Collection[Link]) -> str:
    problems = {link.address: str(link.problem).rstrip(".") for link in links if link.view is None}
    for link in links:
        for address in link.view.unreachable if link.view else ():
            problems.setdefault(address, f"from {link.address}")
    return ", ".join(f"{address} ({problem})" for address, problem in problems.items())


class BrokerGroup:
    """One broker group as a client sees it: its links, its leader, and the calls that await an answer."""

    def __init__(self, name: str, nursery: trio.Nursery, *, compress: bool = False) -> None:
        self.name = name
        self.compress = compress
        self.id = ""
        self.met = False  # one of its own brokers has given that id, and not only a name server
        self.listed_under_other_id = False  # the name servers know its name only as another group's
        self.leader: Link | None = None
        self.leadership = 0  # counts the changes of leader, and of the connection to it
        self.layouts = 0  # the highest count of changes to layouts that it has reported
        self.time = GroupTime()
        self.max_body_bytes = MAX_BODY_BYTES  # the leader's, which refuses a whole request for one larger body
        self.links: dict[str, Link] = {}
        self.clock_watchers: set[Callable[[], None]] = set()
        self._clock = current_clock()
        self._clock_lead_s = 0.0
        self._term = 0
        self._patient_until = -math.inf
        self._calls: dict[int, Call[Any]] = {}
        self._ids = count(2)  # 0 is the server's own, and 1 is the `Watch`
        self._alarm = Alarm()
        self._outage: outage.Outage | None = outage.Outage(name, self.diagnosis)  # None while it has a leader
        self._leader_lost = Signal()
        self._closed = False
        self._nursery = nursery
        nursery.start_soon(self._enforce_deadlines)
        nursery.start_soon(self._watch_outages)

    @property
    def reachable(self) -> bool:
        return any(link.view for link in self.links.values())

    @property
    def replaced(self) -> bool:
        """Whether another group has taken its place, so that only a new client can go on."""
        return self._outage is not None and isinstance(self._outage.fatal_error, GroupReplaced)

    def now(self) -> float:
        """Return trio's time, moved on as far as a test has moved the brokers'."""
        return trio.current_time() + self._clock_lead_s

    def follow_clock(self, lead_s: float) -> None:
        if lead_s > self._clock_lead_s:
            self._clock_lead_s = lead_s
            for watcher in self.clock_watchers:
                watcher()

    @property
    def is_slowed(self) -> bool:
        """Whether the leader has lately held this client back, for its user's quota."""
        return trio.current_time() < self._patient_until

    def put_off(self, deadline: float) -> float:
        """Return the time to give up at. A client that is over its quota is slowed, and does not time out."""
        return max(deadline, self._patient_until)

    def has_passed(self, deadline: float) -> bool:
        return trio.current_time() >= self.put_off(deadline)

    def check_open(self) -> None:
        if self._closed:
            raise client_closed()

    def submit(self, call: Call[Any]) -> None:
        """Send a call to the leader, now or as soon as there is one."""
        self.check_open()
        call.id = next(self._ids)
        self._calls[call.id] = call
        self._alarm.ring_by(call.deadline)
        if self.leader is None or (connection := self.leader.connection) is None:
            return
        try:
            call.request.check_supported(self.leader.address, connection.feature_level)
        except Refused as refusal:
            self._nursery.start_soon(self._refuse_later, call, refusal)
            return
        call.sent = True
        call.sent_at = self._clock.monotonic()
        connection.send((call.id, *call.head), call.blob)

    async def _refuse_later(self, call: Call[Any], refusal: Refused) -> None:
        """Callers do not expect their callback to run inside `submit`."""
        self._give_up(call, str(refusal), refusal)

    def withdraw(self, call: Call[Any]) -> None:
        """Forget a call, without running its callback."""
        if self._calls.pop(call.id, None) and call.sent:
            self.tell(Abandon(call.id))

    def tell(self, request: Request[Done]) -> None:
        """Send the leader, if there is one, a request that has no reply."""
        if self.leader is not None and self.leader.connection is not None:
            self.leader.connection.send_request(0, request)

    async def call(self, request: Request[ReplyT], /, *, deadline: float, blob: Buffer = b"") -> ReplyT:
        """Make a request of the leader, and return its reply."""
        reply, _ = await self.call_in_full(request, deadline=deadline, blob=blob)
        return reply

    async def call_in_full(
        self, request: Request[ReplyT], /, *, deadline: float, blob: Buffer = b""
    ) -> tuple[ReplyT, memoryview]:
        """Make a request of the leader, and return its reply and the reply's blob."""
        await trio.lowlevel.checkpoint_if_cancelled()
        answered = trio.Event()
        answers: list[tuple[ReplyT | Error, memoryview]] = []

        def done(result: ReplyT | Error, blob: memoryview) -> None:
            answers.append((result, blob))
            answered.set()

        call = Call(request, blob, deadline, done)
        self.submit(call)
        try:
            await answered.wait()
        finally:
            self.withdraw(call)
        result, reply_blob = answers[0]
        if isinstance(result, Error):
            raise result
        return result, reply_blob

    def close(self) -> None:
        self._closed = True
        for call in list(self._calls.values()):
            self._give_up(call, "the client was closed")

    def unavailable(self) -> Unavailable:
        return Unavailable(f"the deadline passed, and nothing was done: {self.diagnosis()}")

    def diagnosis(self) -> str:
        """Say why a request is not being answered, and what to do about it."""
        problems = describe_problems(self.links.values())
        group = f"broker group {self.name!r}"
        if self.leader is None and (replacement := self._replacement()) is not None:
            return str(replacement)
        if not self.links:
            return f"no broker of {group} is known. Start it, and give a name server or one of its brokers as a server."
        if not self.reachable:
            return f"cannot reach {problems}. Check that the brokers of {group} are running."
        state = f"the leader, {self.leader.address}, did not answer" if self.leader else "the group has no leader"
        unreachable = f" Unreachable: {problems}." if problems else ""
        views = [link.view for link in self.links.values() if link.view is not None]
        if full := sorted({address for view in views for address in view.full_disks}):
            return (
                f"{state}.{unreachable} The disk is nearly full on {', '.join(full)}, and what needs room waits. "
                "To see what can be freed, run: mqcluster status"
            )
        return f"{state}.{unreachable} A majority of the brokers of {group} must be running."

    def _replacement(self) -> GroupReplaced | None:
        taken = [link for link in self.links.values() if link.view is None and isinstance(link.problem, GroupReplaced)]
        if not (self.met and (taken or self.listed_under_other_id)):
            return None
        sign = describe_problems(taken) if taken else "the name servers list another group of that name"
        return GroupReplaced(
            f"broker group {self.name!r} was restored or replaced: {sign}. "
            "To use the new group, connect again or restart the program."
        )

    def _shut_out(self) -> Error | None:
        """Return the refusal, if most brokers turn away this client's credentials or its version."""
        unconnected = [link for link in self.links.values() if link.view is None]
        refusing = [link for link in unconnected if isinstance(link.problem, AccessDenied | ProtocolError)]
        if len(refusing) * 2 <= len(self.links):
            return None
        kind = type(refusing[0].problem)
        return kind(f"broker group {self.name!r} no longer lets this client in: {describe_problems(refusing)}.")

    async def _watch_outages(self) -> None:
        """Fail the requests that wait for a leader who will never come, those without a deadline above all."""
        while not self._closed:
            if (present := self._outage) is None:
                await self._leader_lost.wait()
                continue
            await trio.sleep(outage.CHECK_PERIOD_S)
            if present is not self._outage or self._closed:
                continue
            present.check(self._replacement() or self._shut_out())
            if (error := present.fatal_error) is not None:
                for call in list(self._calls.values()):
                    self._give_up(call, str(error), type(error)(*error.args))

    async def _enforce_deadlines(self) -> None:
        while True:
            first = min((call.deadline for call in self._calls.values()), default=math.inf)
            await self._alarm.sleep_until(self.put_off(first))
            now = trio.current_time()
            if now < self._patient_until:
                continue
            overdue = [call for call in self._calls.values() if call.deadline <= now]
            if any(now - call.deadline > _BLOCKED_S and call.sent for call in overdue):
                await trio.sleep(_BLOCKED_S)
            for call in overdue:
                self._give_up(call, f"the deadline passed: {self.diagnosis()}")

    def _give_up(self, call: Call[Any], why: str, refusal: Error | None = None) -> None:
        if self._calls.get(call.id) is not call:
            return
        self.withdraw(call)
        if call.writes and (call.sent or call.in_doubt):
            call.done(UnknownOutcome(f"the request may or may not have taken effect, since {why}"), _NO_BLOB)
        else:
            call.done(refusal or Unavailable(f"nothing was done, since {why}"), _NO_BLOB)

    def answered(self, link: Link, call_id: int, result: Any, blob: memoryview) -> None:
        if isinstance(result, Slowed):
            self._patient_until = trio.current_time() + SLOWED_GRACE_S
            if isinstance(result, SendAgain):
                self._send_again(link, call_id)
            return
        if link is not self.leader or (call := self._calls.get(call_id)) is None:
            return
        call.sent = type(result) is Deposed  # a deposed leader may have stored it, so it stays in doubt
        if isinstance(result, NotLeader | Deposed) and link.view is not None:
            link.view = link.view._replace(leading=False)
            self.choose_leader()
        else:
            del self._calls[call_id]
            call.finish(result, blob)

    def _send_again(self, link: Link, call_id: int) -> None:
        """The broker keeps the connection's later sends waiting until it has this one, or knows that none will come."""
        if link.connection is None:
            return
        if link is self.leader and (call := self._calls.get(call_id)) is not None:
            link.connection.send((call.id, *call.head), call.blob)
        else:
            link.connection.send_request(0, Abandon(call_id))

    def choose_leader(self) -> None:
        """Follow the broker that leads in the latest term, and send it every open request, in order."""
        leader = None
        term = self._term
        for link in self.links.values():
            if link.view is not None and link.view.leading and link.view.term >= term:
                leader = link
                term = link.view.term
        if (leader, term) == (self.leader, self._term) or self._closed:
            return
        logger.debug("the leader of %r is now %s", self.name, leader and leader.address)
        self.leader = leader
        self._term = term
        self.leadership += 1
        self._note_outage()
        if leader is not None and leader.view is not None:
            self.max_body_bytes = leader.view.max_body_bytes
        else:  # the next may be a broker that has just come back
            for link in self.links.values():
                link.pause.cancel()
        calls = self._calls
        self._calls = {}
        for call in calls.values():
            call.in_doubt |= call.sent
            call.sent = False
            call.deadline = min(call.deadline, trio.current_time() + call.outage_s)
            self.submit(call)

    def _note_outage(self) -> None:
        if self.leader is None and self._outage is None:
            self._outage = outage.Outage(self.name, self.diagnosis)
            self._leader_lost.fire()
        elif self.leader is not None and self._outage is not None:
            self._outage.end()
            self._outage = None


def client_closed() -> Refused:
    return Refused("the client is closed. Use it inside its `with` block.")
