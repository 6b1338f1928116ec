"""Handing a subscription's messages off to other threads, many at a time, for the asyncio and blocking APIs.

Those threads read from `available` until it runs out, and then have trio's thread call `refill`. Several may read
at once without a lock: each step on a deque or on a batch's iterator is atomic.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import trio

from mqcluster.client.consumer.drain_log import log_cut_short, log_waiting
from mqcluster.client.consumer.group_subscription import GroupSubscription
from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.client.consumer.intake import Demand
from mqcluster.client.consumer.member import Member
from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.consumer.options import Reading, check_no_queues
from mqcluster.client.consumer.prefetch import SharedBatch
from mqcluster.client.consumer.reader import Reader
from mqcluster.client.message import Message, ReceivedBatch, Unread
from mqcluster.protocol.util.clock import current_clock

# One refill should last about this long, so that a slow reader alternates between broker groups.
_REFILL_S = 0.02
# The bounds on a refill of single messages. They are all alive at once, and more would keep the garbage collector busy.
_SMALLEST_REFILL = 8
_LARGEST_REFILL = 512
_SHARED_BATCHES = 256
_POLL_S = 0.002

# A batch, its messages to read, and when to stop reading them, if ever. An ordered consumer makes one for each
# message, so it is a plain tuple.
Slice = tuple[ReceivedBatch, Unread, float | None]


def available(hand_off: "HandOff", refill: Callable[[], bool] = lambda: False) -> Iterator[Message]:
    """Yield what has been handed off, and go on for as long as `refill` then says that there is more."""
    message: Message
    monotonic = hand_off.clock.monotonic
    while True:
        for batch, unread, ends_at in hand_off.slices():
            for message, message.slot, message.body in unread:
                message.batch = batch
                yield message
                if ends_at and monotonic() >= ends_at:
                    break
        if not refill():
            return


class ReaderHandOff:
    """The hand-off without a consumer group. Nothing is ever taken back, so it passes on whole replies."""

    def __init__(self, subscription: Reader) -> None:
        self.subscription = subscription
        self.clock = current_clock()
        self._slices: deque[Slice] = deque()

    def slices(self) -> Iterator[Slice]:
        with suppress(IndexError, ValueError):  # another thread was first
            while self._slices:
                first = self._slices[0]
                yield first
                self._slices.remove(first)

    async def refill(self, wanted: int = 1) -> bool:
        """Wait until there are messages. False means that there will be none, or that it is idle."""
        if self._slices:
            return True
        batches = await self.subscription.receive_batches()
        self._slices.extend([(batch, batch.open(), None) for batch in batches])
        return bool(batches)


class _Offer(NamedTuple):
    """What other threads may read besides the member's `handed_off` messages. It is replaced whole, for their sake."""

    member: Member
    batches: deque[SharedBatch]
    expires_at: float


class GroupHandOff(GroupSubscription):
    """The hand-off in a consumer group. The messages stay the member's, which can give back those not taken."""

    def __init__(self, membership: GroupMembership, timeout_s: float) -> None:
        super().__init__(membership, timeout_s)
        self.subscription = self
        self.clock = current_clock()
        self._offer = _Offer(membership.current, deque(), expires_at=0.0)
        self._refill_size = _SMALLEST_REFILL
        self._refilled_at = 0.0
        self._first: Message | None = None  # of the last refill; only it can be in isolation
        self._refilling = trio.Lock()

    # On other threads

    def slices(self) -> Iterator[Slice]:
        member, shared, expires_at = self._offer
        handed_off = member.prefetched.handed_off
        stop_at = self.clock.monotonic() + _REFILL_S
        with suppress(IndexError, ValueError):  # it has run out, or another thread was first
            while (now := self.clock.monotonic()) < stop_at and member.has_lease(now):
                if handed_off:
                    message = handed_off.popleft()
                    yield message.batch, iter([(message, message.slot, message.body)]), None
                elif now < expires_at:
                    first = shared[0]
                    ends_at = member.slice_end(now)
                    yield first.batch, first.unread, ends_at
                    if self.clock.monotonic() < ends_at:  # so the reader stopped because the batch ran out
                        shared.remove(first)
                else:
                    return

    @property
    def has_available(self) -> bool:
        member, shared, expires_at = self._offer
        now = self.clock.monotonic()
        return bool(member.prefetched.handed_off or (shared and now < expires_at)) and member.has_lease(now)

    # On trio's thread

    def _take(self) -> None:
        """Never go on with the present time slice: only a new one starts with what was handed off before."""

    async def refill(self, wanted: int = 1) -> bool:
        """Wait until there are messages. False means that there will be none, or that it is idle."""
        async with self._refilling:
            if self.has_available:
                return True
            self._membership.apply_queued_acks()
            if self.clock.monotonic() - self._refilled_at < _REFILL_S:
                self._refill_size = min(self._refill_size * 2, _LARGEST_REFILL)
            else:
                self._refill_size = max(self._refill_size // 2, _SMALLEST_REFILL)
            if (first := await self._next(wanted)) is None:
                return False
            self._hand_off(first)
            return True

    def _hand_off(self, first: Message) -> None:
        """Offer `first` and what follows it: as whole batches, or singly if each must be looked at."""
        member = self._membership.member_of(first)
        self._first = first
        self._refilled_at = self.clock.monotonic()
        messages = [first, *member.prefetched.recall()]
        shared = [] if member.has_suspects else member.prefetched.share(_SHARED_BATCHES)
        if not shared and not member.committer.is_isolating:
            while len(messages) < self._refill_size and (message := member.prefetched.take()):
                if member.has_suspects and member.is_suspect(message):
                    self._held_back = message  # it will be the first of the next refill
                    break
                messages.append(message)
        member.prefetched.handed_off.extend(messages)
        self._offer = _Offer(member, deque(shared), self.clock.monotonic() + _REFILL_S)


class HandlerPool(GroupHandOff):
    """The hand-off for `consume`, whose workers each settle a message before they take another."""

    def __init__(self, membership: GroupMembership, timeout_s: float, concurrency: int) -> None:
        super().__init__(membership, timeout_s)
        membership.demand = self._demand
        self._concurrency = concurrency
        self._busy: set[object] = set()  # a token for each worker; unlike a count, a set needs no lock
        self._ended = False

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def _demand(self) -> Demand:
        """The workers that are free wait for the one that is in `refill`. None starts while a suspect runs."""
        is_held_up = self._busy and self._suspect_is_open()
        return Demand(self._concurrency, 0 if is_held_up else self._concurrency - len(self._busy))

    @contextmanager
    def working(self) -> Iterator[Iterator[Message]]:
        """Give a worker what is available. It counts as busy for the length of the block."""
        token = object()
        try:
            self._busy.add(token)
            yield available(self)
        finally:
            self._busy.discard(token)

    async def refill(self, wanted: int = 1) -> bool:
        while not self._ended:
            # Nothing else starts while a message is in isolation, so that a death blames the right one.
            while self._busy and self._suspect_is_open():  # noqa: ASYNC110 - the workers are on other threads
                await trio.sleep(_POLL_S)
            was_busy = self.is_busy  # if so, a handler may yet free a shard key or ask for a retry
            if await super().refill():
                return True
            self._ended = not was_busy or self._membership.stopping
            await trio.sleep(0 if self._ended else _REFILL_S)
        return False

    def _suspect_is_open(self) -> bool:
        first = self._first
        return self._offer.member.committer.is_isolating and first is not None and batch_of(first).is_open(first)

    async def drain(self, drain_s: Callable[[], float]) -> None:
        """Hand out nothing more, and wait for the busy workers. `drain_s()` may shrink meanwhile."""
        self._membership.stop()
        if self._busy:
            log_waiting(self._membership)
        began = self.clock.monotonic()
        with trio.CancelScope(shield=True):
            while self._busy and self.clock.monotonic() < began + drain_s():  # noqa: ASYNC110 - the workers are on other threads
                await trio.sleep(_POLL_S)
        if self._busy:
            log_cut_short(self._membership)


HandOff = ReaderHandOff | GroupHandOff


async def refill_within(hand_off: HandOff, wanted: int, wait_s: float) -> bool:
    """Like `refill`, but False also means that the time has passed."""
    with hand_off.subscription._giving_up_after(wait_s):
        return await hand_off.refill(wanted)
    return False


@asynccontextmanager
async def open_hand_off(reading: Reading, group: str | None, queues: Collection[int] | None) -> AsyncIterator[HandOff]:
    if group is None:
        async with aclosing(await reading.open_reader(queues)) as subscription:
            yield ReaderHandOff(subscription)
    else:
        check_no_queues(queues)
        async with reading.joined(reading.membership(group, for_threads=True)) as membership:
            yield GroupHandOff(membership, reading.timeout_s)


@asynccontextmanager
async def open_handler_pool(
    reading: Reading, group: str, concurrency: int, drain_s: Callable[[], float]
) -> AsyncIterator[HandlerPool]:
    """However the block ends, running handlers get `drain_s()` to finish."""
    async with reading.joined(reading.membership(group, for_threads=True)) as membership:
        pool = HandlerPool(membership, reading.timeout_s, concurrency)
        try:
            yield pool
        finally:
            await pool.drain(drain_s)
