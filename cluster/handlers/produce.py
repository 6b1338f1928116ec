"""The leader's handling of a send request, up to the log."""

from collections.abc import Callable, Hashable
from functools import partial

import trio

from mqcluster.cluster.leader.clients import ConnectedClients
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.throttle import SMALL_SEND_BYTES, Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles, handles_at_once
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import HalfRule, OpenProducer, Send, SendBatch
from mqcluster.cluster.state.producers import Producers
from mqcluster.cluster.state.send_results import BatchRefusal, SendResult
from mqcluster.protocol.batch import NO_COLUMNS
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import check_expanded_size, expanded_size, is_compressed
from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import Error, LimitExceeded, ProtocolError, Refused, pack_error
from mqcluster.protocol.limits import (
    KIB,
    MAX_REQUEST_BATCHES,
    MAX_REQUEST_BYTES,
    MIB,
    check_body_size,
    check_key,
    check_name,
)
from mqcluster.protocol.requests import produce as requests
from mqcluster.protocol.requests.produce import BatchHeader, BatchRefused, BatchStored, Half, ProducerOpened
from mqcluster.protocol.transactions import MAX_HALF_BATCH_MESSAGES
from mqcluster.protocol.unpacking import check_payload
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.proposer import OnResult
from mqcluster.scheduler.leader.timers import Timers, fix_timing
from mqcluster.scheduler.state.commands import DelayRule

_NO_BLOB = memoryview(b"")

# Checking a send is counted in bytes of attributes. This much takes about 15 ms, and more is done on a thread.
_INLINE_WORK = 512 * KIB
_WORK_PER_BATCH = 256
_BODY_BYTES_PER_WORK = 16
_DELAY_FACTOR = 8  # due times are among the attributes, and sorting by them costs more than decoding them

# The batches and their payloads as they are to be stored, and the delayed ones' first due times.
_Checked = tuple[list[SendBatch], list[Buffer], list[int]]


def _work_to_check(headers: tuple[BatchHeader, ...], blob: memoryview) -> int:
    work = 0
    start = 0
    for header in headers:
        size_bytes = header.size_bytes
        if is_compressed(blob, start + header.columns_bytes):
            size_bytes = expanded_size(blob[start : start + size_bytes], header.columns_bytes)
        start += header.size_bytes
        work += _WORK_PER_BATCH + header.messages + size_bytes // _BODY_BYTES_PER_WORK
        work += header.columns_bytes * (1 if header.rule is None else _DELAY_FACTOR)
    return work


class ProduceHandlers:
    """Checks each send and proposes it. A send has no task of its own: the proposer's callback sends the reply."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        producers: Producers,
        timers: Timers,
        room: Room,
        throttle: Throttle,
        clients: ConnectedClients,
        latency: Histogram,
        settings: Settings,
    ) -> None:
        self._clock = current_clock()
        self._proposals = proposals
        self._time = time
        self._producers = producers
        self._timers = timers
        self._room = room
        self._throttle = throttle
        self._clients = clients
        self._latency = latency
        self._max_body_bytes = settings.max_body_bytes
        self._first_check_ms = settings.check_policy.first_ms
        self._dedup_ms = round(settings.dedup_window_s * 1000)
        self._checking = trio.CapacityLimiter(1)  # more threads would only take the interpreter from the event loop

    @handles(requests.OpenProducer)
    async def open_producer(self, request: requests.OpenProducer, exchange: Exchange) -> ProducerOpened:
        self._room.check()
        return ProducerOpened(await self._proposals.execute(OpenProducer(exchange.user.name)))

    @handles_at_once(requests.Send)
    def send(self, request: requests.Send, exchange: Exchange) -> None:
        blob = exchange.blob
        exchange.blob = _NO_BLOB  # the exchange lasts until the reply, and need not keep the payload that long
        if len(blob) > MAX_REQUEST_BYTES or len(request.batches) > MAX_REQUEST_BATCHES:
            raise LimitExceeded(
                f"a request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB or {MAX_REQUEST_BATCHES} batches. "
                "Send less at a time."
            )
        if not request.batches or not 0 < request.floor <= request.sequence:
            raise ProtocolError("a send has no batches, or a floor above its sequence")
        # Even without room, a repeat is told that it was stored.
        if self._room.is_full() and request.sequence > self._producers.get(request.producer_id).last_sequence:
            self._room.check()
        received_at = self._clock.monotonic()
        if len(blob) < SMALL_SEND_BYTES:
            self._throttle.small_send_at = received_at
        if _work_to_check(request.batches, blob) <= _INLINE_WORK:
            checked = self._check_batches(request.batches, blob, self._time.latest_ms)
            self._submit(request, exchange, blob, checked, received_at)
        else:
            exchange.connection.unfinished_send = partial(self._check_on_a_thread, request, exchange, blob, received_at)

    async def _check_on_a_thread(
        self, request: requests.Send, exchange: Exchange, blob: memoryview, received_at: float
    ) -> None:
        now_ms = self._time.latest_ms()
        try:
            check = partial(self._check_batches, request.batches, blob, lambda: now_ms)
            checked = await trio.to_thread.run_sync(check, limiter=self._checking)
            self._submit(request, exchange, blob, checked, received_at)
        except (Refused, ProtocolError) as error:
            exchange.fail(error)
        except Exception as raised:  # noqa: BLE001 - as for any request, a bug ends only this one
            exchange.fail_unexpectedly(requests.Send, raised)

    def _submit(
        self, request: requests.Send, exchange: Exchange, blob: memoryview, checked: _Checked, received_at: float
    ) -> None:
        batches, payloads, dues_ms = checked
        command = Send(
            request.producer_id,
            request.sequence,
            request.floor,
            request.chained,
            self._dedup_ms,
            batches,
            hashes_long_keys=True,
        )
        size_bytes = len(blob) + len(batches) * _WORK_PER_BATCH
        answer = partial(self._answer, exchange, received_at, size_bytes)
        if dues_ms:
            self._submit_delayed(command, b"".join(payloads), min(dues_ms), answer, exchange.connection)
        else:
            self._proposals.submit(command, blob, answer, exchange.connection)
        exchange.connection.unanswered_send_bytes += size_bytes
        self._clients.add_producer(exchange.connection)

    def _answer(self, exchange: Exchange, received_at: float, size_bytes: int, result: SendResult | Error) -> None:
        exchange.connection.unanswered_send_bytes -= size_bytes
        if isinstance(result, Error):
            exchange.fail(result)
            return
        try:
            outcomes = [
                BatchRefused(pack_error(each.to_error())) if isinstance(each, BatchRefusal) else BatchStored(*each)
                for each in result
            ]
            self._latency.observe(self._clock.monotonic() - received_at)
            exchange.reply(requests.SendOutcomes(tuple(outcomes)))
        except Exception as raised:  # noqa: BLE001 - this is called from apply, where a failure stops the broker
            exchange.fail_unexpectedly(requests.Send, raised)

    def _check_batches(self, headers: tuple[BatchHeader, ...], blob: memoryview, now_ms: Callable[[], int]) -> _Checked:
        """It may run on a thread, so it uses nothing that changes."""
        batches = []
        payloads = []
        dues_ms = []
        start = 0
        expanded_bytes = 0
        for header in headers:
            check_name("topic", header.topic)
            if header.dedup_key is not None:
                check_key("a deduplication key", header.dedup_key)
            rule = header.rule
            crc = header.crc
            size_bytes = header.size_bytes
            columns_bytes = header.columns_bytes
            payload: Buffer = blob[start : start + size_bytes]
            start += size_bytes
            if is_compressed(payload, columns_bytes):
                if rule is not None:  # releases and commits size their entries by what is stored
                    raise ProtocolError("a delayed or half batch is compressed")
                size_bytes = expanded_size(payload, columns_bytes)
                expanded_bytes += size_bytes
                check_expanded_size(expanded_bytes)
            bodies, columns = check_payload(payload, header.messages, columns_bytes, crc)
            if size_bytes > self._max_body_bytes:
                check_body_size(max(map(len, bodies)), self._max_body_bytes)
            timing = None
            half = None
            if rule is None:
                if columns.dues:
                    raise ProtocolError("a batch has due times but no delay rule")
            elif isinstance(rule, Half):
                if columns.dues or header.dedup_key is not None:
                    raise ProtocolError("a half batch has due times or a deduplication key")
                if header.messages > MAX_HALF_BATCH_MESSAGES:
                    raise LimitExceeded(f"a half batch is limited to {MAX_HALF_BATCH_MESSAGES:,} messages. Split it.")
                half = self._half_rule(rule, now_ms())
            else:
                timing, payload, crc = fix_timing(rule.kind_and_value(), payload, crc, bodies, columns, now_ms())
                dues_ms.append(timing.first_due_ms)
            batches.append(
                SendBatch(
                    header.topic,
                    header.queue,
                    header.messages,
                    columns_bytes,
                    len(payload),
                    crc,
                    header.dedup_key,
                    timing,
                    half,
                )
            )
            payloads.append(payload)
        if start != len(blob):
            raise ProtocolError("a send's batches do not add up to its blob")
        return batches, payloads, dues_ms

    def _half_rule(self, half: Half, now_ms: int) -> HalfRule:
        """A producer's immunity puts the first check off. It never hastens it."""
        check_delay("a transaction's immunity", half.immunity_ms)
        check_name("producer group", half.producer_group)
        delay = None
        if half.delay is not None:
            kind, value = half.delay.kind_and_value()
            if value is None:
                raise ProtocolError("a half batch has a malformed delay: it needs one value for all its messages")
            delay = DelayRule(kind, value)
            fix_timing(delay, b"", 0, (), NO_COLUMNS, now_ms)  # refuse now what its commit would
        return HalfRule(half.producer_group, delay, max(self._first_check_ms, half.immunity_ms))

    def _submit_delayed(self, command: Send, blob: bytes, due_ms: int, answer: OnResult, origin: Hashable) -> None:
        """Until the send is applied, no release may pass its first due time."""
        unapplied = self._timers.unapplied_dues_ms

        def applied(result: object) -> None:
            unapplied.remove(due_ms)
            answer(result)

        unapplied.append(due_ms)
        try:
            self._proposals.submit(command, blob, applied, origin)
        except Exception:
            unapplied.remove(due_ms)
            raise
