"""Polls for a member's messages, and measures how long it has been idle."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import JoinInfo
from mqcluster.protocol.requests.members import Poll, PollReply, Receipt
from mqcluster.protocol.util.clock import current_clock

_POLL_S = 60.0
_SHORTEST_UNCOUNTED_POLL_S = 0.1


class Ask(NamedTuple):
    """What a member is to poll for. The first three are as in `Poll`."""

    credit: int
    follows_keys: bool
    handlers: int
    probes: bool  # a member or a reader waits to hear whether there is anything, so it first asks without waiting


class Fetcher:
    """Has one long poll out at a time.

    Idle time is the sum of the polls that came back empty, so an outage adds nothing to it.
    """

    def __init__(
        self,
        group: BrokerGroup,
        prefetched: PrefetchBuffer,
        join_info: JoinInfo,
        idle_s: float,
        has_room_for: Callable[[int], bool],
        on_reply: Callable[[PollReply | Error], None],
    ) -> None:
        self.found_nothing = False  # the last poll came back empty, and it has been polling ever since
        self.asked_at = 0.0
        self._clock = current_clock()
        self._group = group
        self._prefetched = prefetched
        self._join_info = join_info
        self._has_room_for = has_room_for
        self._on_reply = on_reply
        self._call: Call[PollReply] | None = None
        self._poll: Poll | None = None  # the last that was sent
        self._idle_s = max(idle_s, 0.001)
        self._idle_for_s = 0.0
        self._poll_counts_s = 0.0  # what the poll that is out adds to the idle time, if it finds the member caught up
        self._was_caught_up = True

    @property
    def is_polling(self) -> bool:
        return self._call is not None

    @property
    def credit(self) -> int:
        """How many messages the poll that is out may bring."""
        return 0 if self._call is None or self._poll is None else self._poll.credit

    @property
    def is_idle(self) -> bool:
        return self._idle_for_s >= self._idle_s and not self._prefetched.is_retrying

    def restart_idle(self) -> None:
        if self._idle_for_s >= self._idle_s:  # the poll that is out is a long one
            self.cancel()
        self._idle_for_s = 0.0
        self._poll_counts_s = 0.0

    def cancel(self) -> None:
        """Withdraw the poll. Its reply may be on its way, and the leader then frees those messages."""
        if self._call is not None:
            self._group.withdraw(self._call)
            self._call = None
            self.found_nothing = False
            self._send_receipt(is_wanted=False)

    def rest(self) -> None:
        """Say that the member asks for nothing now, and so cannot know that there is nothing."""
        if self._call is None:
            self.found_nothing = False
            self._idle_for_s = 0.0

    def poll(self, session: int, ask: Ask) -> None:
        if self._prefetched.is_retrying:
            self.restart_idle()
        if self._call is not None:
            return
        wait_s = _POLL_S
        if self._idle_for_s < self._idle_s:
            wait_s = min(wait_s, self._idle_s - self._idle_for_s)
        if ask.probes and not self.found_nothing:
            wait_s = 0.0
        self._poll_counts_s = 0.0 if self._prefetched.is_retrying else wait_s
        if wait_s and (self._prefetched.is_retrying or not self._was_caught_up):
            wait_s = max(wait_s, _SHORTEST_UNCOUNTED_POLL_S)
        self._poll = Poll(
            self._prefetched.subscription_id,
            self._join_info.member_id,
            session,
            1 if self._poll is None else self._poll.number + 1,
            ask.credit,
            float(wait_s),
            ask.follows_keys,
            ask.handlers,
        )
        self.asked_at = self._clock.monotonic()
        self._call = Call(self._poll, b"", math.inf, self._on_answer)
        self._group.submit(self._call)

    def _on_answer(self, reply: PollReply | Error, blob: memoryview) -> None:
        """A receipt leaves before any handler can block this process, so the leader knows what may be running."""
        self._call = None
        owes_receipt = False
        if not isinstance(reply, Error):
            self._group.time.observe(self.asked_at, reply.began_ms, reply.ended_ms)
            self.found_nothing = not reply.leased
            self._was_caught_up = reply.is_caught_up or bool(reply.leased)
            if reply.leased:
                self._idle_for_s = 0.0
                owes_receipt = self._take_in(reply, blob)
            elif reply.is_caught_up:
                self._idle_for_s += self._poll_counts_s
        answered = self._poll
        self._on_reply(reply)
        if owes_receipt and self._poll is answered:  # the next poll would have said as much
            self._send_receipt(is_wanted=True)

    def _take_in(self, reply: PollReply, blob: memoryview) -> bool:
        """Keep a reply's messages or refuse them, and return whether they were kept."""
        is_overtaking = self._prefetched.is_ordered and bool(self._prefetched.releases)
        if is_overtaking or not self._has_room_for(sum([batch.messages for batch in reply.batches])):
            self._send_receipt(is_wanted=False)
            return False
        self._prefetched.add(self._group, self._join_info.topic, reply, blob)
        return True

    def _send_receipt(self, *, is_wanted: bool) -> None:
        poll = self._poll
        assert poll is not None
        if self._group.leader is not None:  # the next leader will ask what the member holds
            receipt = Receipt(poll.subscription_id, poll.member_id, poll.session, poll.number, is_wanted)
            self._group.submit(Call(receipt, b"", math.inf, lambda *_: None))
