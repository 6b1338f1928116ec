"""Lending a subscription's messages to other threads, many at a time.

Those threads call `available` until it runs out, and then have trio's thread call `refill`.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from time import monotonic

import trio

from mqcluster.client.consumer.group_subscription import GroupSubscription
from mqcluster.client.consumer.in_flight import InFlightBatch, batch_of
from mqcluster.client.consumer.member import Member
from mqcluster.client.consumer.membership import GroupMembership
from mqcluster.client.consumer.options import Reading, check_no_queues
from mqcluster.client.consumer.reader import Reader
from mqcluster.client.message import Message, ReceivedBatch, Unread

# A loan should last about this long, so that a slow reader takes turns between broker groups.
_LOAN_S = 0.02
# Messages that are lent one by one are all alive at once, and more would keep the garbage collector busy.
_SMALLEST_LOAN, _LARGEST_LOAN = 8, 512
_SHARED_BATCHES = 256
_POLL_S = 0.002

Slice = tuple[ReceivedBatch, Unread, float | None]  # messages, and when to stop taking them


def available(hand_off: "HandOff", refill: Callable[[], bool] = lambda: False) -> Iterator[Message]:
    """Yield what is lent, for as long as `refill` then says that there is more."""
    message: Message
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
    def __init__(self, subscription: Reader) -> None:
        self.subscription = subscription
        self._batches: deque[Slice] = deque()

    def slices(self) -> Iterator[Slice]:
        with suppress(IndexError, ValueError):  # another thread was first
            while self._batches:
                yield (turn := self._batches[0])
                self._batches.remove(turn)

    async def refill(self) -> bool:
        """Wait until there are messages. False means that there will be none, or that it is idle."""
        if self._batches:
            return True
        batches = await self.subscription.receive_batches()
        self._batches.extend([(batch, batch.open(), None) for batch in batches])
        return bool(batches)


class GroupHandOff(GroupSubscription):
    """What is lent stays in the member's window, which takes it back if its queue must move."""

    def __init__(self, membership: GroupMembership, timeout_s: float) -> None:
        super().__init__(membership, timeout_s)
        self.subscription = self
        self._loan: tuple[Member, deque[tuple[InFlightBatch, Unread]], float] = (membership.current, deque(), 0.0)
        self._size, self._lent_at = _SMALLEST_LOAN, 0.0
        self._first: Message | None = None
        self._refilling = trio.Lock()

    def slices(self) -> Iterator[Slice]:
        (member, shared, shared_until), began = self._loan, monotonic()
        with suppress(IndexError, ValueError):  # it has run out, or another thread was first
            while (now := monotonic()) < began + _LOAN_S and member.has_lease(now):
                if member.prefetched.handed_off:
                    message = member.prefetched.handed_off.popleft()
                    yield message.batch, iter([(message, message.slot, message.body)]), None
                elif now < shared_until:
                    yield *(batch := shared[0]), (ends_at := member.slice_end(now))
                    if monotonic() < ends_at:
                        shared.remove(batch)
                else:
                    return

    @property
    def has_available(self) -> bool:
        (member, shared, shared_until), now = self._loan, monotonic()
        return bool(member.prefetched.handed_off or (shared and now < shared_until)) and member.has_lease(now)

    def _take(self) -> None:
        """Only the start of a turn looks at what was lent before."""

    async def refill(self) -> bool:
        async with self._refilling:
            if self.has_available:
                return True
            self._membership.apply_queued_acks()
            size = self._size * 2 if monotonic() - self._lent_at < _LOAN_S else self._size // 2
            self._size = min(max(size, _SMALLEST_LOAN), _LARGEST_LOAN)
            if (first := await self._next()) is not None:
                self._lend(first)
            return first is not None

    def _lend(self, first: Message) -> None:
        member = self._membership.member_of(first)
        self._first, self._lent_at = first, monotonic()
        loan = [first, *member.prefetched.recall()]
        shared = [] if member.has_suspects else member.prefetched.share(_SHARED_BATCHES)
        size = 0 if shared or member.committer.is_isolating else self._size
        while len(loan) < size and (message := member.prefetched.take()):
            if member.has_suspects and member.is_suspect(message):
                self._kept = message
                break
            loan.append(message)
        member.prefetched.handed_off += loan
        self._loan = member, deque(shared), monotonic() + _LOAN_S


class HandlerPool(GroupHandOff):
    """A lending to several workers, which settle each message before they take another."""

    def __init__(self, membership: GroupMembership, timeout_s: float) -> None:
        super().__init__(membership, timeout_s)
        membership.is_handling = lambda: True
        self._busy: set[object] = set()
        self._ended = False

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    @contextmanager
    def working(self) -> Iterator[Iterator[Message]]:
        """Give a worker what is available. It counts as busy for the length of the block."""
        try:
            self._busy.add(token := object())
            yield available(self)
        finally:
            self._busy.discard(token)

    async def refill(self) -> bool:
        while not self._ended:
            # Nothing else starts during a trial, so that a death blames the right message.
            while self._busy and self._is_trying():  # noqa: ASYNC110 - the workers are on other threads
                await trio.sleep(_POLL_S)
            was_quiet = not self._busy  # or else its handler may yet release or retry a message
            if await super().refill():
                return True
            self._ended = was_quiet or self._membership.stopping
            await trio.sleep(0 if self._ended else _LOAN_S)
        return False

    def _is_trying(self) -> bool:
        first, lender = self._first, self._loan[0]
        return lender.committer.is_isolating and first is not None and batch_of(first).is_open(first)

    async def drain(self, drain_s: Callable[[], float]) -> None:
        self._membership.stop()
        began = monotonic()
        with trio.CancelScope(shield=True):
            while self._busy and monotonic() < began + drain_s():  # noqa: ASYNC110 - the workers are on other threads
                await trio.sleep(_POLL_S)


HandOff = ReaderHandOff | GroupHandOff


@asynccontextmanager
async def open_hand_off(reading: Reading, group: str | None, queues: Collection[int] | None) -> AsyncIterator[HandOff]:
    if group is None:
        async with aclosing(await reading.alone(queues)) as subscription:
            yield ReaderHandOff(subscription)
    else:
        check_no_queues(queues)
        async with reading.joined(reading.membership(group, for_threads=True)) as membership:
            yield GroupHandOff(membership, reading.timeout_s)


@asynccontextmanager
async def open_handler_pool(reading: Reading, group: str, drain_s: Callable[[], float]) -> AsyncIterator[HandlerPool]:
    """However the block ends, running handlers get `drain_s()` to finish."""
    async with reading.joined(reading.membership(group, for_threads=True)) as membership:
        pool = HandlerPool(membership, reading.timeout_s)
        try:
            yield pool
        finally:
            await pool.drain(drain_s)
