"""A send request while it is being filled, and its batches."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import trio
from msgspec.structs import astuple

from mqcluster.client.producer.delay_rules import PlainRule, declared_rule
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol import delays
from mqcluster.protocol.batch import (
    ATTRIBUTE_FIELDS,
    NO_ATTRIBUTES,
    NO_COLUMNS,
    Attributes,
    columns_of_values,
    pack_payload,
)
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.requests.produce import BatchHeader, BatchStored, SendOutcomes, SplitOutcome
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import from_epoch_ms

REQUEST_BYTES = 512 * KIB
# Brokers work per batch, so a pipelined request grows by this for each queue in it, and its batches stay long.
_QUEUE_ROOM_BYTES = 4 * KIB
_LARGEST_REQUEST_BYTES = 3 * REQUEST_BYTES  # too small for more messages than one batch may have
# A client that is over its quota gains nothing by large requests, and other users' sends would wait behind each.
_SLOWED_REQUEST_BYTES = 64 * KIB
# What a message and a batch count as, besides their bytes. So a request has at most 2,048 batches.
MESSAGE_COST_BYTES = 16
_BATCH_COST_BYTES = 256
# A broker applies a request in one go while all others wait, and may read its disk for each deduplication key.
_DEDUP_KEYS_PER_REQUEST = 1024
# Awaited sends that share a request share its deadline, which may cost the later ones this part of their timeout.
_SHARED_DEADLINE_SLACK = 0.01

# Stands for the lists that most batches have no use for. A send to many topics makes a batch for each message.
# It is a tuple, so that adding to it by mistake fails, and does not reach other batches.
_NEVER_FILLED: Any = ()

Rule = PlainRule | None
# Which messages of a topic keep their order among themselves. `lane_of` makes one.
Lane = str | tuple[str, bool]


class Batch:
    """Messages for one queue that are sent together, and later what became of them."""

    __slots__ = (
        "attribute_values",
        "bodies",
        "callbacks",
        "count",
        "dedup_key",
        "dedup_keys",
        "dues",
        "finished",
        "group",
        "limit",
        "outcome",
        "queue",
        "request",
        "rule",
        "topic",
    )

    def __init__(self, request: "SendRequest", topic: str, queue: int, rule: Rule, dedup_key: str | None) -> None:
        self.request = request
        self.group = request.group
        self.finished = request.finished
        self.topic = topic
        self.queue = queue
        self.rule = rule
        self.dedup_key = dedup_key  # of the whole batch
        self.dedup_keys: list[str] = _NEVER_FILLED  # or else one for each message, or for none
        self.bodies: list[bytes] = []
        # Each message's `Attributes` in a row, up to the last that has any. Tuples would keep the collector busy.
        self.attribute_values: list[Any] = _NEVER_FILLED
        self.dues: list[int] = _NEVER_FILLED if rule is None else []  # each message's value for the rule
        self.callbacks: list[tuple[Callable[[Any], object], Any]] = _NEVER_FILLED  # each with its argument
        self.limit = 0  # messages without a key go here while it has fewer
        self.count = 0
        self.outcome: BatchStored | SplitOutcome | Error | None = None

    def append(self, body: bytes, attributes: Attributes, size_bytes: int, rule: Rule) -> None:
        if attributes is not NO_ATTRIBUTES:
            self.pad_attributes()
            self.attribute_values += attributes
        if rule is not None and rule[0] in (delays.AFTER, delays.AT):
            self.dues.append(rule[1])
        self.bodies.append(body)
        self.request.room_bytes -= size_bytes

    def call_when_done(self, callback: Callable[[Any], object], argument: object) -> None:
        if not self.callbacks:
            self.callbacks = []
        self.callbacks.append((callback, argument))

    def pad_attributes(self) -> None:
        """Give the last messages blank attributes, if they have none, so that more can follow."""
        if self.attribute_values is _NEVER_FILLED:
            self.attribute_values = []
        self.attribute_values += [None] * (len(self.bodies) * ATTRIBUTE_FIELDS - len(self.attribute_values))

    def set_messages(self, bodies: list[bytes], attributes: Iterable[Attributes]) -> None:
        """Fill a batch that takes no other messages."""
        self.bodies = bodies
        self.attribute_values = list(chain.from_iterable(attributes))

    def seal(self) -> tuple[BatchHeader, bytes]:
        """Return the header and the payload, and let go of the messages."""
        self.count = len(self.bodies)
        self.limit = 0
        rule = self.rule
        if self.dues and self.dues.count(self.dues[0]) == self.count:
            self.dues = []  # they are all the same, so the rule says it for every message
        elif self.dues and rule is not None:
            kind, _ = rule
            rule = (kind, None)
        columns = NO_COLUMNS
        if self.attribute_values or self.dues:
            self.pad_attributes()
            columns = columns_of_values(self.attribute_values, self.dues or None)
        columns_bytes, payload = pack_payload(self.bodies, columns, compressed=self.group.compress and not rule)
        self.bodies = self.attribute_values = _NEVER_FILLED
        declared = None if rule is None else declared_rule(rule)
        header = BatchHeader(
            self.topic, self.queue, self.count, columns_bytes, len(payload), checksum(payload), self.dedup_key, declared
        )
        if self.dedup_keys:
            if self.count == 1:  # the leader has less to do for the key of a whole batch
                header.dedup_key = self.dedup_keys[0]
            else:
                header.dedup_keys = tuple(self.dedup_keys)
            self.dedup_keys = _NEVER_FILLED
        return header, payload

    def duplicates(self) -> int:
        """Count the messages that were not stored, because their deduplication keys had been used."""
        parts = self.outcome.parts if isinstance(self.outcome, SplitOutcome) else [self.outcome]
        return sum([part.messages for part in parts if isinstance(part, BatchStored) and part.duplicate])

    def receipt(self, index: int) -> Receipt:
        outcome = self.outcome
        if type(outcome) is SplitOutcome:
            outcome, index = outcome.locate(index)
        if not isinstance(outcome, BatchStored):
            if not isinstance(outcome, Error):
                raise InvalidRequest("the send is not done yet. Await it first.")
            raise type(outcome)(*outcome.args)  # a copy, since many tasks may raise it
        first_id, _, queue, offset, received_ms, due_ms, duplicate = astuple(outcome)
        due_at = None
        if due_ms is not None:
            if self.dues and self.rule is not None and received_ms is not None:
                due_ms = delays.due_time(self.rule[0], self.dues[index], received_ms)
            due_at = from_epoch_ms(due_ms)
        elif offset is not None:
            offset += index
        group = self.group
        fields = (format_id(group.id, first_id + index), self.topic, group.name, queue, offset, due_at, duplicate)
        return tuple.__new__(Receipt, fields)  # which skips a call in Python for each message


class SendRequest:
    """The batches that go to one broker group in one `Send`."""

    def __init__(self, group: BrokerGroup, timeout_s: float, deadline: float, *, chained: bool) -> None:
        self.group = group
        self.timeout_s = timeout_s
        self.deadline = deadline
        self.finished = trio.Event()
        self._clock = current_clock()
        self.joinable_until = math.inf if chained else self._clock.monotonic() + timeout_s * _SHARED_DEADLINE_SLACK
        self.batches: list[Batch] = []
        self.last: dict[Lane, dict[int, Batch]] = {}  # by lane and queue, the batch that may take more
        self.room_bytes = self._capacity_bytes = self._header_room_bytes = REQUEST_BYTES
        self.room_for_dedup_keys = _DEDUP_KEYS_PER_REQUEST
        self._largest_bytes = _LARGEST_REQUEST_BYTES if chained else REQUEST_BYTES
        if group.is_slowed:
            self.room_bytes = self._capacity_bytes = self._largest_bytes = _SLOWED_REQUEST_BYTES
        self.sequence = self.messages = 0
        self.call: Call[SendOutcomes] | None = None

    @property
    def size_bytes(self) -> int:
        return self._capacity_bytes - self.room_bytes

    @property
    def has_dedup_keys(self) -> bool:
        return self.room_for_dedup_keys < _DEDUP_KEYS_PER_REQUEST

    def _grow(self, by_bytes: int) -> None:
        self._capacity_bytes += by_bytes
        self.room_bytes += by_bytes

    def takes(self, body: bytes, size_bytes: int, timeout_s: float) -> bool:
        """Tell whether a message has room here, and can share this request's deadline."""
        return (
            size_bytes <= self.room_bytes
            and timeout_s == self.timeout_s
            and self._clock.monotonic() < self.joinable_until
            and len(body) <= self.group.max_body_bytes
        )

    def batch_for(self, topic: str, queue: int, rule: Rule, dedup_key: str | None) -> Batch:
        """Return the batch that is to take one more message, and note the message's deduplication key."""
        if dedup_key is None:
            return self.shared_batch(topic, queue, rule, deduplicated=False)
        batch = self.shared_batch(topic, queue, rule, deduplicated=True)
        batch.dedup_keys.append(dedup_key)
        self.count_dedup_keys(1)
        return batch

    def shared_batch(self, topic: str, queue: int, rule: Rule, *, deduplicated: bool) -> Batch:
        """Return the queue's open batch, or a new one if that has messages of another kind."""
        by_queue = self.last.get(lane_of(topic, rule))
        batch = None if by_queue is None else by_queue.get(queue)
        if (
            batch is None
            or bool(batch.dedup_keys) != deduplicated
            # The leader may take repeats out of a batch, which it cannot once that is sorted by due time.
            or not (batch.rule == rule if deduplicated else can_share(batch.rule, rule))
        ):
            batch = self.open_batch(topic, queue, rule, None, shared=True)
            if deduplicated:
                batch.dedup_keys = []
        return batch

    def count_dedup_keys(self, count: int) -> None:
        self.room_for_dedup_keys -= count
        if self.room_for_dedup_keys <= 0:
            self._take_no_more()

    def _take_no_more(self) -> None:
        self._grow(-max(0, self.room_bytes))
        self._largest_bytes = 0

    def end_batches(self, topic: str) -> None:
        """Have a topic's next undelayed messages start new batches."""
        for batch in self.last.pop(topic, {}).values():
            batch.limit = 0

    def open_batch(self, topic: str, queue: int, rule: Rule, dedup_key: str | None, *, shared: bool) -> Batch:
        """Start a batch. Nothing more goes in the queue's previous one, which keeps the queue in order."""
        by_queue = self.last.setdefault(lane_of(topic, rule), {})
        if (previous := by_queue.pop(queue, None)) is not None:
            previous.limit = 0
        batch = Batch(self, topic, queue, rule, dedup_key)
        self.batches.append(batch)
        self.room_bytes -= _BATCH_COST_BYTES
        self._header_room_bytes -= _BATCH_COST_BYTES
        if dedup_key is not None:
            self.count_dedup_keys(1)
        if shared:
            by_queue[queue] = batch
        if self._header_room_bytes <= 0:
            self._take_no_more()  # it has as many batches as it may
        elif shared and previous is None and self._capacity_bytes < self._largest_bytes:
            self._grow(_QUEUE_ROOM_BYTES)
        return batch


def lane_of(topic: str, rule: Rule) -> Lane:
    """Undelayed, delayed and half messages each keep their own order in a queue."""
    return topic if rule is None else (topic, rule[0] == delays.HALF)


def can_share(first: Rule, second: Rule) -> bool:
    """Messages share a batch if they have the same rule, or are both delayed by a time, or both until one."""
    if first == second:
        return True
    if first is None or second is None:
        return False
    kind = first[0]
    return kind == second[0] and kind in (delays.AFTER, delays.AT)
