"""The producer's side of transactions: beginning and deciding them."""

import enum
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

import trio

from mqcluster.client.message import Message, ReceivedBatch
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.send_pipeline import SendPipeline
from mqcluster.client.producer.sender import Sender
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol import transactions as states
from mqcluster.protocol.errors import Conflict, Error, InvalidRequest, NotFound
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.requests.base import Rows
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.transactions import DecideTransactions, HalfBatchHeader, Verdict
from mqcluster.protocol.util.tasks import Signal

# The longest that verdicts wait for the half messages in flight, whose own verdicts can then share their request.
_GATHER_S = 0.005


class Decision(enum.Enum):
    """A checker's answer: what is to become of a transaction."""

    COMMIT = states.COMMITTED
    ROLLBACK = states.ROLLED_BACK
    UNKNOWN = states.UNKNOWN


class TransactionInfo(NamedTuple):
    """A transaction that has no decision yet."""

    id: str
    producer_group: str
    state: str  # undecided or parked
    checks: int  # how many were answered with "unknown"
    stored_at: datetime
    message: Message


class _HalfBatch(ReceivedBatch):
    """A batch of half messages, which have no offsets yet."""

    checks: Sequence[int]  # for each, how many were answered with "unknown"

    def offset_of(self, position: int) -> int:
        return -1


def check_number(message: Message) -> int:
    """Return which check a checker has been given this half message for, from 1."""
    assert isinstance(message.batch, _HalfBatch)
    return message.batch.checks[message.position] + 1


def read_half_batches(
    group: BrokerGroup, page: Iterable[HalfBatchHeader], blob: memoryview
) -> Iterator[TransactionInfo]:
    """Yield the transactions in a reply that have no decision."""
    start = 0
    for half_batch in page:
        header = DeliveredBatch(
            stream=0,
            size_bytes=half_batch.size_bytes,
            queue=half_batch.queue,
            first_offset=0,
            messages=len(half_batch.states),
            columns_bytes=half_batch.columns_bytes,
            first_id=half_batch.first_id,
            stored_ms=half_batch.stored_ms,
            due_ms=None,
            offsets=None,
        )
        payload = blob[start : start + half_batch.size_bytes]
        start += half_batch.size_bytes
        batch = _HalfBatch((group.id, group.name), half_batch.topic, header, payload)
        batch.checks = half_batch.checks
        for message in batch.messages():
            state = half_batch.states[message.position]
            if state in (states.UNDECIDED, states.PARKED):
                name = states.STATE_NAMES[state]
                checks = half_batch.checks[message.position]
                yield TransactionInfo(message.id, half_batch.producer_group, name, checks, message.stored_at, message)


@dataclass
class _Round:
    """The verdicts that share one request, and its result."""

    timeout_s: float
    verdicts: list[Verdict] = field(default_factory=list)
    answered: trio.Event = field(default_factory=trio.Event)
    result: tuple[int, ...] | Error = ()

    def finish(self, reply: Rows[int] | Error, blob: memoryview) -> None:
        self.result = reply if isinstance(reply, Error) else reply.rows
        self.answered.set()


class Decider:
    """Verdicts for one broker group. Those that tasks reach together share a request."""

    def __init__(self, group: BrokerGroup, pipeline: SendPipeline) -> None:
        self._group = group
        self._pipeline = pipeline
        self._round: _Round | None = None
        self._filling = Signal()

    async def run(self) -> None:
        while True:
            while self._round is None:
                await self._filling.wait()
            # The leader would hold it behind the half messages in flight anyway. Their verdicts can then join it.
            if not self._pipeline.idle:
                with trio.move_on_after(_GATHER_S):
                    await self._pipeline.flush()
                await trio.lowlevel.checkpoint()
            self._send()

    def _send(self) -> None:
        round_ = self._round
        self._round = None
        if round_ is not None:
            deadline = trio.current_time() + round_.timeout_s
            self._group.submit(Call(DecideTransactions(tuple(round_.verdicts)), b"", deadline, round_.finish))

    async def submit(self, transaction_id: str, action: int, checks_seen: int, timeout_s: float) -> int:
        """Return the transaction's state after the verdict."""
        verdict = Verdict(parse_id(self._group.id, transaction_id), action, checks_seen)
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
        return round_.result[place]

    async def decide(self, transaction_id: str, action: int, timeout_s: float) -> None:
        """Commit, roll back or resume. Repeating a decision succeeds; contradicting one raises `Conflict`."""
        state = await self.submit(transaction_id, action, 0, timeout_s)
        if state == states.FORGOTTEN:
            raise NotFound(
                f"there is no transaction {transaction_id}, or it was decided over an hour ago. "
                "To see those that are open, run: mqcluster txn list"
            )
        if state != (states.UNDECIDED if action == states.RESUME else action):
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
        self._cluster = cluster
        self._sender = sender
        self._by_name: dict[str, Decider] = {}

    def of(self, broker_group: str) -> Decider:
        if broker_group not in self._by_name:
            self._cluster.check_open()
            group = self._cluster.group(broker_group)
            self._by_name[broker_group] = Decider(group, self._sender.pipeline(group))
            self._cluster.nursery.start_soon(self._by_name[broker_group].run)
        return self._by_name[broker_group]

    def close(self) -> None:
        for decider in self._by_name.values():
            decider.close()


class Transaction:
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    def __init__(self, deciders: Deciders, begin: Callable[[], Awaitable[Receipt]], timeout_s: float) -> None:
        self.id = ""  # which is also the message's
        self._deciders = deciders
        self._begin = begin
        self._timeout_s = timeout_s
        self._broker_group = ""
        self._skip_commit_on_exit = False

    async def __aenter__(self) -> Self:
        if self.id:
            raise InvalidRequest("this transaction has been used. Call client.transaction again for another.")
        deciders = self._deciders
        deciders.beginning.add(self)
        try:
            receipt = await self._begin()
            self.id = receipt.id
            self._broker_group = receipt.broker_group
            deciders.open_ids.add(self.id)
        finally:
            deciders.beginning.discard(self)
            deciders.began.fire()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An exception does not say whether the local work committed, so the back-check must ask.
        try:
            if kind is None and not self._skip_commit_on_exit:
                await self.commit()
        finally:
            self._deciders.open_ids.discard(self.id)

    async def commit(self) -> None:
        await self._decide(states.COMMITTED)

    async def rollback(self) -> None:
        await self._decide(states.ROLLED_BACK)

    async def _decide(self, action: int) -> None:
        if not self.id:
            raise InvalidRequest("this transaction has not begun. Enter it with `async with` first.")
        self._skip_commit_on_exit = True
        await self._deciders.of(self._broker_group).decide(self.id, action, self._timeout_s)

    def defer(self) -> None:
        """Leave the decision to the back-check, or to a later `commit` or `rollback`."""
        self._skip_commit_on_exit = True
