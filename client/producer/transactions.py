"""The producer's side of transactions: beginning and deciding them."""

import enum
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Self

import trio

from mqcluster.client.message import Message, ReceivedBatch
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.send_pipeline import SendPipeline
from mqcluster.client.producer.sender import Sender
from mqcluster.client.routing.broker_group import BrokerGroup, Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol import transactions as states
from mqcluster.protocol.errors import Conflict, Error, InvalidRequest, NotFound
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import Signal

_GATHER_S = 0.005


class Decision(enum.Enum):
    COMMIT = states.COMMITTED
    ROLLBACK = states.ROLLED_BACK
    UNKNOWN = states.UNKNOWN


class TransactionInfo(NamedTuple):
    id: str
    producer_group: str
    state: str  # undecided or parked
    checks: int  # how many were answered with "unknown"
    stored_at: datetime
    message: Message


class _HalfBatch(ReceivedBatch):
    def offset_of(self, position: int) -> int:
        return -1


def read_halves(group: BrokerGroup, rows: Any, blob: memoryview) -> Iterator[TransactionInfo]:
    """Yield the transactions in a reply that have no decision."""
    start = 0
    for producer_group, topic, queue, first_id, stored_ms, state_of, checks, columns_bytes, size_bytes in rows:
        header = (0, size_bytes, queue, 0, len(state_of), columns_bytes, first_id, stored_ms, None, None)
        for message in _HalfBatch((group.id, group.name), topic, header, blob[start : start + size_bytes]).messages():
            if (state := state_of[message.position]) in (states.UNDECIDED, states.PARKED):
                name, count = states.STATE_NAMES[state], checks[message.position]
                yield TransactionInfo(message.id, producer_group, name, count, message.stored_at, message)
        start += size_bytes


@dataclass
class _Round:
    timeout_s: float
    verdicts: list[tuple[int, int, int]] = field(default_factory=list)
    answered: trio.Event = field(default_factory=trio.Event)
    result: Any = None


class Decider:
    """Verdicts for one broker group. Those that tasks reach together share a request."""

    def __init__(self, group: BrokerGroup, outbox: SendPipeline) -> None:
        self._group, self._outbox = group, outbox
        self._round: _Round | None = None
        self._filling = Signal()

    async def run(self) -> None:
        while True:
            while self._round is None:
                await self._filling.wait()
            # The leader would hold it behind the half messages in flight anyway. Their verdicts can then join it.
            if not self._outbox.idle:
                with trio.move_on_after(_GATHER_S):
                    await self._outbox.flush()
                await trio.lowlevel.checkpoint()
            self._send()

    def _send(self) -> None:
        round_, self._round = self._round, None
        if round_ is not None:
            deadline = trio.current_time() + round_.timeout_s
            done = partial(_answered, round_)
            self._group.submit(Call((Op.DECIDE, round_.verdicts), b"", deadline, done, writes=True))

    async def submit(self, transaction_id: str, what: int, seen: int, timeout_s: float) -> int:
        """Return the transaction's state after the verdict."""
        verdict = (parse_id(self._group.id, transaction_id), what, seen)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._group.check_open()
        round_ = self._round
        if round_ is None or round_.timeout_s != timeout_s or len(round_.verdicts) == states.MAX_VERDICTS_PER_REQUEST:
            self._send()
            round_ = self._round = _Round(timeout_s)
            self._filling.fire()
        place = len(round_.verdicts)
        round_.verdicts.append(verdict)
        await round_.answered.wait()
        if isinstance(round_.result, Error):
            raise type(round_.result)(*round_.result.args)
        state: int = round_.result[place]
        return state

    async def decide(self, transaction_id: str, what: int, timeout_s: float) -> None:
        """Commit, roll back or resume. Repeating a decision succeeds; contradicting one raises `Conflict`."""
        state = await self.submit(transaction_id, what, 0, timeout_s)
        if state == states.FORGOTTEN:
            raise NotFound(
                f"there is no transaction {transaction_id}, or it was decided over an hour ago. "
                "To see those that are open, run: mqcluster txn list"
            )
        if state != (states.UNDECIDED if what == states.RESUME else what):
            hint = " Deleting its topic rolls one back too." if state == states.ROLLED_BACK else ""
            name = states.STATE_NAMES[state]
            raise Conflict(f"transaction {transaction_id} is already {name}, and that stands.{hint}")

    def close(self) -> None:
        self._send()


class Deciders:
    """A client's deciders, and its transactions that are under way."""

    def __init__(self, cluster: Cluster, sender: Sender) -> None:
        self.open_ids: set[str] = set()  # of the transactions whose local work is running in this client
        self.beginning: set[Transaction] = set()  # those whose ids are not known yet
        self.began = Signal()
        self._cluster, self._sender = cluster, sender
        self._by_name: dict[str, Decider] = {}

    def of(self, broker_group: str) -> Decider:
        if broker_group not in self._by_name:
            self._cluster.check_open()
            group = self._cluster.group(broker_group)
            self._by_name[broker_group] = Decider(group, self._sender.outbox(group))
            self._cluster.nursery.start_soon(self._by_name[broker_group].run)
        return self._by_name[broker_group]

    def close(self) -> None:
        for decider in self._by_name.values():
            decider.close()


def _answered(round_: _Round, result: Any, blob: memoryview) -> None:
    round_.result = result
    round_.answered.set()


class Transaction:
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    def __init__(self, deciders: Deciders, begin: Callable[[], Awaitable[Receipt]], timeout_s: float) -> None:
        self.id = ""  # which is also the message's
        self._deciders, self._begin, self._timeout_s = deciders, begin, timeout_s
        self._broker_group = ""
        self._left_alone = False

    async def __aenter__(self) -> Self:
        if self.id:
            raise InvalidRequest("this transaction has been used. Call client.transaction again for another.")
        deciders = self._deciders
        deciders.beginning.add(self)
        try:
            receipt = await self._begin()
            self.id, self._broker_group = receipt.id, receipt.broker_group
            deciders.open_ids.add(self.id)
        finally:
            deciders.beginning.discard(self)
            deciders.began.fire()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An exception does not say whether the local work committed, so the back-check must ask.
        try:
            if kind is None and not self._left_alone:
                await self.commit()
        finally:
            self._deciders.open_ids.discard(self.id)

    async def commit(self) -> None:
        await self._decide(states.COMMITTED)

    async def rollback(self) -> None:
        await self._decide(states.ROLLED_BACK)

    async def _decide(self, what: int) -> None:
        if not self.id:
            raise InvalidRequest("this transaction has not begun. Enter it with `async with` first.")
        self._left_alone = True
        await self._deciders.of(self._broker_group).decide(self.id, what, self._timeout_s)

    def defer(self) -> None:
        """Leave the decision to the back-check, or to a later `commit` or `rollback`."""
        self._left_alone = True
