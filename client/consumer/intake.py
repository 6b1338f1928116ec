"""How many messages each of a consumer's members asks for, and when it gives some back.

A member asks for one message for each free handler, and for as many more as the program has lately got through in a
moment. So slow jobs never wait behind each other, and a fast reader gets whole batches.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from mqcluster.client.consumer.fetcher import Ask
from mqcluster.client.consumer.member import Member
from mqcluster.protocol.limits import MIB

_MOMENT_S = 0.04
# A member that has held or asked for far more than it needs for this long gives that back, or withdraws its poll.
_EXCESS_S = 0.05
_EXCESS_FACTOR = 4
# A new member's pace is judged from less than a moment, but as if that were at least this share of one.
_LEAST_SHARE_SEEN = 1 / 4
_BUFFER_BYTES = 32 * MIB
# The members behind one wait no longer than this to hear that it has nothing.
_PROBE_S = 0.5


class Demand(NamedTuple):
    """What the program can take."""

    handlers: int
    free_handlers: int
    messages_each: int = 1  # how many a handler takes at once
    is_hurried: bool = False  # a reader is to be told at once if there is nothing

    @property
    def wanted_now(self) -> int:
        return self.free_handlers * self.messages_each


class Pace:
    """How many of a member's messages the program has taken lately. Time counts only while its handlers are busy."""

    def __init__(self) -> None:
        self._taken_count = 0
        self._recent = 0.0
        self._busy_s = 0.0

    def observe(self, taken_count: int, busy_s: float) -> None:
        """Note how many were ever taken. The new ones are taken to be spread over the time since the last call."""
        moments = busy_s / _MOMENT_S
        weight = -math.expm1(-moments) / moments if moments else 1.0
        self._recent = self._recent * math.exp(-moments) + max(taken_count - self._taken_count, 0) * weight
        self._taken_count = taken_count
        self._busy_s += busy_s

    def ahead(self, demand: Demand) -> int:
        """Return how many to hold beyond what the handlers take. It is 0 unless each has soon come back for more."""
        share_seen = max(_LEAST_SHARE_SEEN, -math.expm1(-self._busy_s / _MOMENT_S))
        return max(0, int(2 * (self._recent - demand.handlers * demand.messages_each) / share_seen))


class _Stock:
    """What one member has that is not begun."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.pace = Pace()
        self.ready = 0
        self.unstarted = 0  # those that are ready, and those that wait for their keys
        self.ahead = 0
        self.excess_since = math.inf


class Intake:
    """Shares a consumer's demand among its members.

    An earlier topic is asked first, and a later one only once that has nothing. Slow handlers take turns in the same
    way among the broker groups of one topic, so that one free handler leases one message.
    """

    def __init__(self, topics: Sequence[str], prefetch: int, demand: Callable[[], Demand]) -> None:
        self._topics = list(topics)
        self._prefetch = prefetch
        self._demand = demand
        self._stocks: list[_Stock] = []
        self._observed_at = 0.0
        self._busy_share = 0.0  # of the handlers, since then

    def add(self, member: Member) -> None:
        self._stocks.append(_Stock(member))

    def room_at(self, broker_group: str) -> int:
        """Return how many more messages `prefetch` allows from one broker group."""
        buffers = [stock.member.prefetched for stock in self._stocks if stock.member.group.name == broker_group]
        return self._prefetch - sum([buffer.open_count for buffer in buffers])

    def observe(self, now: float) -> float:
        """Bring the paces up to date, and give back what is too much. Return when to look again."""
        demand = self._demand()
        busy_s = (now - self._observed_at) * self._busy_share
        self._observed_at = now
        for stock in self._stocks:
            self._take_stock(stock, demand, busy_s)
        self._keep_rivals_asking(demand)
        for stock in self._stocks:
            self._shed_excess(stock, demand, now)
        # The free handlers are about to take what is ready, which is not seen until one of them has finished.
        busy = demand.handlers - demand.free_handlers + sum([stock.ready for stock in self._stocks])
        self._busy_share = min(1.0, busy / demand.handlers)
        may_grow_excessive = busy and any(
            stock.unstarted or stock.member.fetcher.credit > demand.wanted_now for stock in self._stocks
        )
        return now + _EXCESS_S / 2 if may_grow_excessive else math.inf

    def _take_stock(self, stock: _Stock, demand: Demand, busy_s: float) -> None:
        prefetched = stock.member.prefetched
        stock.ready = prefetched.ready_count
        stock.unstarted = stock.ready + prefetched.blocked_count
        stock.pace.observe(prefetched.taken_count(stock.unstarted), busy_s)
        stock.ahead = min(stock.pace.ahead(demand), self._prefetch)
        stock.member.is_fast = stock.ahead > 0

    def _keep_rivals_asking(self, demand: Demand) -> None:
        """A fast member leaves no handler free. So that it starves none that ranks as high, those too hold a few."""
        last_fast_rank = max([self._rank(stock) for stock in self._stocks if stock.ahead], default=-1)
        for stock in self._stocks:
            if not stock.ahead and self._rank(stock) <= last_fast_rank:
                stock.ahead = min(demand.handlers * demand.messages_each, self._prefetch)

    def _shed_excess(self, stock: _Stock, demand: Demand, now: float) -> None:
        member = stock.member
        most = _EXCESS_FACTOR * stock.ahead + demand.wanted_now
        if max(stock.unstarted, member.fetcher.credit) <= most:
            stock.excess_since = math.inf
        elif now < stock.excess_since + _EXCESS_S:
            stock.excess_since = min(stock.excess_since, now)
        else:
            stock.excess_since = math.inf
            if member.fetcher.credit > most:
                member.fetcher.cancel()
            if stock.unstarted > most:
                member.prefetched.give_back_unstarted()
                member.prefetched.collect()
                stock.ready = stock.unstarted = 0

    def fetch(self, now: float) -> float:
        """Have the members poll for what is wanted. Return when to look again."""
        demand = self._demand()
        ready = 0  # in the topics so far
        waits_until = 0.0  # for an earlier member's answer
        self._stocks.sort(key=lambda stock: (self._rank(stock), stock.member.fetched_at))
        for _, of_topic in groupby(self._stocks, self._rank):
            stocks = list(of_topic)
            ready += sum([stock.ready for stock in stocks])
            needed = max(0, demand.free_handlers - ready) * demand.messages_each
            waits_for_earlier_topic = now < waits_until
            for stock in stocks:
                member = stock.member
                is_its_turn = not waits_for_earlier_topic and (stock.ahead > 0 or now >= waits_until)
                member.fetch(self._ask(stock, demand, needed) if is_its_turn else None)
                if member.fetcher.is_polling and not member.fetcher.found_nothing:
                    waits_until = max(waits_until, member.fetcher.asked_at + _PROBE_S)
                elif stock.ready and member.has_lease(now):  # it has more, and will ask when it needs to
                    waits_until = max(waits_until, now + _PROBE_S)
        return waits_until if now < waits_until and len(self._stocks) > 1 else math.inf

    def _ask(self, stock: _Stock, demand: Demand, needed: int) -> Ask | None:
        """What is held ahead is topped up once half of it has gone, or a handler is free."""
        member = stock.member
        extra = max(0, stock.ahead - stock.unstarted)
        if (not needed and extra * 2 < stock.ahead) or member.prefetched.open_bytes >= _BUFFER_BYTES:
            return None
        credit = min(needed + extra, self.room_at(member.group.name))
        probes = demand.is_hurried or len(self._stocks) > 1
        return Ask(credit, extra > 0, demand.handlers, probes) if credit > 0 else None

    def _rank(self, stock: _Stock) -> int:
        return self._topics.index(stock.member.join_info.topic)
