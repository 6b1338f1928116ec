"""The leader's handling of a send request, up to the log."""

from functools import partial
from time import monotonic
from types import NoneType
from typing import Any

from mqcluster.cluster.leader.retention import Retention
from mqcluster.cluster.leader.throttle import SMALL_SEND_BYTES, Throttle
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import HalfRule, OpenProducer, Send, SendBatch
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.send_results import BatchRefusal
from mqcluster.protocol.batch import NO_COLUMNS, SEND_HEADER, check_payload
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import check_expanded_size, expanded_size, is_compressed
from mqcluster.protocol.delays import HALF, check_delay
from mqcluster.protocol.errors import DiskFull, Error, LimitExceeded, ProtocolError, pack_error
from mqcluster.protocol.limits import MAX_REQUEST_BYTES, MIB, check_body_size, check_key, check_name
from mqcluster.protocol.requests import check_fields
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.replication.node import Node
from mqcluster.replication.proposer import Done
from mqcluster.scheduler.leader.timers import Timers, fix_timing
from mqcluster.scheduler.state.commands import DelayRule

_MAX_BATCHES = 4096


class ProduceHandlers:
    def __init__(self, node: Node, machine: Machine, timers: Timers, retention: Retention, settings: Settings) -> None:
        self._node, self._machine, self._timers, self._retention = node, machine, timers, retention
        self.pacing = Throttle(node.log)
        self.latency = Histogram()
        self._max_body_bytes = settings.max_body_bytes
        self._first_check_ms = settings.check_policy.first_ms
        self._dedup_ms = round(settings.dedup_window_s * 1000)

    async def open_producer(self, line: ConnectionContext) -> Any:
        self.check_room()
        return await self._node.execute(OpenProducer(line.user.name))

    def send(
        self, blob: memoryview, done: Done, producer_id: int, sequence: int, floor: int, chained: bool, headers: Any
    ) -> None:
        if len(blob) > MAX_REQUEST_BYTES or len(headers) > _MAX_BATCHES:
            raise LimitExceeded(
                f"a request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB or {_MAX_BATCHES} batches. "
                "Send less at a time."
            )
        if not headers or not 0 < floor <= sequence:
            raise ProtocolError("a send has no batches, or a floor above its sequence")
        if not self._node.health.majority_has_room or self._retention.is_full():
            producer = self._machine.producers.get(producer_id)
            if sequence > producer.last_sequence:  # a repeat is still told that it was stored
                self.check_room()
        received_at = monotonic()
        if len(blob) < SMALL_SEND_BYTES:
            self.pacing.small_send_at = received_at
        done = partial(self._answer, done, received_at)
        batches, payloads, dues_ms = self._check_batches(headers, blob)
        command = Send(producer_id, sequence, floor, chained, self._dedup_ms, batches)
        if dues_ms:
            self._send_delayed(command, b"".join(payloads), min(dues_ms), done)
        else:
            self._node.submit(command, blob, done)

    def _answer(self, done: Done, received_at: float, result: Any) -> None:
        if isinstance(result, Error):
            done(result)
            return
        # A plain tuple encodes in half the time of a named one.
        done([pack_error(each.to_error()) if isinstance(each, BatchRefusal) else tuple(each) for each in result])
        self.latency.observe(monotonic() - received_at)

    def check_room(self) -> None:
        self._retention.check_room()
        health = self._node.health
        if not health.majority_has_room:
            members = self._node.replica.membership.current.members
            full = ", ".join(member.address for member in members if health.is_full(member.id))
            raise DiskFull(
                f"the disk is nearly full on {full}: under {health.min_free_bytes // MIB} MiB are free. "
                "Sends are refused until space is freed there. Reading still works."
            )

    def _check_batches(self, headers: Any, blob: memoryview) -> tuple[list[SendBatch], list[Buffer], list[int]]:
        batches, payloads, dues_ms = [], [], []
        start = total_bytes = 0
        for header in headers:
            topic, queue, count, columns_bytes, size_bytes, crc, dedup_key, rule = check_fields(header, SEND_HEADER)
            check_name("topic", topic)
            if dedup_key is not None:
                check_key("a deduplication key", dedup_key)
            payload: Buffer = blob[start : start + size_bytes]
            start += size_bytes
            if is_compressed(payload, columns_bytes):
                if rule is not None:  # releases and commits size their entries by what is stored
                    raise ProtocolError("a delayed or half batch is compressed")
                size_bytes = expanded_size(payload, columns_bytes)
                check_expanded_size(total_bytes := total_bytes + size_bytes)
            bodies, columns = check_payload(payload, count, columns_bytes, crc)
            if size_bytes > self._max_body_bytes:
                check_body_size(max(map(len, bodies)), self._max_body_bytes)
            timing = half = None
            if rule is not None and rule[:1] == (HALF,) and not columns.dues and dedup_key is None:
                half = self._check_half(rule)
            elif rule is not None:
                timing, payload, crc = fix_timing(rule, payload, crc, bodies, columns, self._node.latest_ms())
                dues_ms.append(timing.first_due_ms)
            elif columns.dues:
                raise ProtocolError("a batch has due times but no delay rule")
            batches.append(SendBatch(topic, queue, count, columns_bytes, len(payload), crc, dedup_key, timing, half))
            payloads.append(payload)
        if start != len(blob):
            raise ProtocolError("a send's batches do not add up to its blob")
        return batches, payloads, dues_ms

    def _check_half(self, rule: Any) -> HalfRule:
        """A producer may add its immunity: a time before which it is not to be checked. That never hastens a check."""
        _, half = check_fields(rule, (int, tuple))
        producer_group, delay = check_fields(half[:2], (str, (tuple, NoneType)))
        (immunity_ms,) = check_fields(half[2:] or (0,), (int,))
        check_delay("a transaction's immunity", immunity_ms)
        check_name("producer group", producer_group)
        if delay is not None:
            fix_timing(check_fields(delay, (int, int)), b"", 0, (), NO_COLUMNS, self._node.latest_ms())
        return HalfRule(producer_group, delay and DelayRule(*delay), max(self._first_check_ms, immunity_ms))

    def _send_delayed(self, command: Send, blob: bytes, due_ms: int, done: Done) -> None:
        unapplied = self._timers.unapplied_dues_ms

        def applied(result: Any) -> None:
            unapplied.remove(due_ms)
            done(result)

        unapplied.append(due_ms)
        try:
            self._node.submit(command, blob, applied)
        except (LimitExceeded, ProtocolError):
            unapplied.remove(due_ms)
            raise
