"""Checking the batches of a send request, and making of them what the log's command will hold."""

from collections.abc import Callable, Collection, Sequence

import trio

from mqcluster.cluster.lookup.extract import pack_key_hashes
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import HalfRule, KeyColumn, SendBatch
from mqcluster.protocol.batch import NO_COLUMNS
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import check_expanded_size, expanded_size, is_compressed
from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import LimitExceeded, ProtocolError
from mqcluster.protocol.limits import (
    KIB,
    MAX_KEY_BYTES,
    MAX_REQUEST_DEDUP_KEYS,
    check_body_size,
    check_key,
    check_name,
)
from mqcluster.protocol.requests.produce import BatchHeader, Half
from mqcluster.protocol.transactions import MAX_HALF_BATCH_MESSAGES
from mqcluster.protocol.unpacking import check_payload
from mqcluster.scheduler.leader.timers import fix_timing
from mqcluster.scheduler.state.commands import DelayRule

# Checking is counted in bytes of attributes. This much takes about 15 ms, and is the most that is done in one step.
STEP_WORK = 512 * KIB
WORK_PER_BATCH = 256
_BODY_BYTES_PER_WORK = 16
_DELAY_FACTOR = 8  # due times are among the attributes, and sorting by them costs more than decoding them
_SLICE_WORK = STEP_WORK // 8
_KEY_HASHES_BYTES = 64 * KIB  # once a command has this much, its other batches are left to the index


class SendCheck:
    """The check of one request, and its results so far. Parts of it may run on a thread."""

    __slots__ = (
        "_blob",
        "_expanded_bytes",
        "_headers",
        "_key_hashes_bytes",
        "_settings",
        "_start",
        "batches",
        "dedup_keys",
        "dues_ms",
        "no_room",
        "payloads",
    )

    def __init__(
        self, headers: Sequence[BatchHeader], blob: memoryview, settings: Settings, no_room: Collection[int] = ()
    ) -> None:
        self.no_room = no_room  # the indexes of the batches that are refused, and whose bytes are left out
        self.batches: list[SendBatch] = []
        self.payloads: list[Buffer] = []  # as they are to be stored
        self.dues_ms: list[int] = []  # the first due time of each delayed batch
        self.dedup_keys = 0  # how many are in columns
        self._headers = headers
        self._blob = blob
        self._settings = settings
        self._start = 0  # of the next batch in the blob
        self._expanded_bytes = 0
        self._key_hashes_bytes = 0

    def step(self, most_work: int, now_ms: Callable[[], int]) -> bool:
        """Check the next batches, as far as that takes no more than `most_work`. Tell whether all are checked."""
        blob = self._blob
        for header in self._headers[len(self.batches) :]:
            if self.no_room and len(self.batches) in self.no_room:
                self._leave_out(header)
                continue
            payload = blob[self._start : self._start + header.size_bytes]
            size_bytes = header.size_bytes
            if compressed := is_compressed(payload, header.columns_bytes):
                size_bytes = expanded_size(payload, header.columns_bytes)
            work = WORK_PER_BATCH + header.messages + size_bytes // _BODY_BYTES_PER_WORK
            most_work -= work + header.columns_bytes * (1 if header.rule is None else _DELAY_FACTOR)
            if most_work < 0:
                return False
            self._check_batch(header, payload, size_bytes, compressed, now_ms)
        if self._start != len(blob):
            raise ProtocolError("a send's batches do not add up to its blob")
        return True

    def _leave_out(self, header: BatchHeader) -> None:
        check_name("topic", header.topic)
        self.batches.append(SendBatch(header.topic, header.queue, 0, 0, 0, 0, no_room=True))
        self.payloads.append(b"")
        self._start += header.size_bytes

    async def finish(self, now_ms: int, slices: TimeSlices, threads: trio.CapacityLimiter) -> None:
        """Check the rest in time slices, and a batch that is too large for one on a thread."""
        while True:
            await slices.yield_if_over()
            count = len(self.batches)
            if self.step(_SLICE_WORK, lambda: now_ms):
                return
            if len(self.batches) == count:
                await trio.to_thread.run_sync(self._check_next, lambda: now_ms, limiter=threads)

    def _check_next(self, now_ms: Callable[[], int]) -> None:
        header = self._headers[len(self.batches)]
        payload = self._blob[self._start : self._start + header.size_bytes]
        size_bytes = expanded_size(payload, header.columns_bytes)
        self._check_batch(header, payload, size_bytes, is_compressed(payload, header.columns_bytes), now_ms)

    def _check_batch(
        self, header: BatchHeader, payload: Buffer, expanded_bytes: int, compressed: bool, now_ms: Callable[[], int]
    ) -> None:
        check_name("topic", header.topic)
        if header.dedup_key is not None:
            check_key("a deduplication key", header.dedup_key)
        key_column = self._key_column(header) if header.dedup_keys else None
        rule = header.rule
        crc = header.crc
        if compressed:
            if rule is not None:  # releases and commits size their entries by what is stored
                raise ProtocolError("a delayed or half batch is compressed")
            self._expanded_bytes += expanded_bytes
            check_expanded_size(self._expanded_bytes)
        bodies, columns = check_payload(payload, header.messages, header.columns_bytes, crc)
        if expanded_bytes > self._settings.max_body_bytes:
            check_body_size(max(map(len, bodies)), self._settings.max_body_bytes)
        timing = None
        half = None
        key_hashes = None
        if rule is None:
            if columns.dues:
                raise ProtocolError("a batch has due times but no delay rule")
            if header.columns_bytes and self._key_hashes_bytes < _KEY_HASHES_BYTES:
                key_hashes = pack_key_hashes(columns, payload[: header.columns_bytes])
                self._key_hashes_bytes += len(key_hashes or b"")
        elif isinstance(rule, Half):
            if columns.dues or header.dedup_key is not None:
                raise ProtocolError("a half batch has due times or a deduplication key")
            if header.messages > MAX_HALF_BATCH_MESSAGES:
                raise LimitExceeded(f"a half batch is limited to {MAX_HALF_BATCH_MESSAGES:,} messages. Split it.")
            half = self._half_rule(rule, now_ms())
        else:
            if columns.dues and key_column is not None:
                raise ProtocolError("a batch has both a due time and a deduplication key for each message")
            timing, payload, crc = fix_timing(rule.kind_and_value(), payload, crc, bodies, columns, now_ms())
            self.dues_ms.append(timing.first_due_ms)
        self.batches.append(
            SendBatch(
                header.topic,
                header.queue,
                header.messages,
                header.columns_bytes,
                len(payload),
                crc,
                header.dedup_key,
                timing,
                half,
                key_column,
                key_hashes=key_hashes,
            )
        )
        self.payloads.append(payload)
        self._start += header.size_bytes

    def _key_column(self, header: BatchHeader) -> KeyColumn:
        keys = header.dedup_keys
        if len(keys) != header.messages or header.dedup_key is not None or isinstance(header.rule, Half):
            raise ProtocolError("a batch's deduplication keys are not one for each message, or it is a half batch")
        self.dedup_keys += len(keys)
        if self.dedup_keys > MAX_REQUEST_DEDUP_KEYS:
            raise LimitExceeded(
                f"a request is over the limit of {MAX_REQUEST_DEDUP_KEYS:,} deduplication keys. Send less at a time."
            )
        if max(map(len, keys)) > MAX_KEY_BYTES // 4:  # UTF-8 has up to four bytes for a character
            for key in keys:
                check_key("a deduplication key", key)
        return KeyColumn(keys)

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
        return HalfRule(half.producer_group, delay, max(self._settings.check_policy.first_ms, half.immunity_ms))
