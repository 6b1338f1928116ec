"""Taking the messages that repeat a deduplication key out of a batch, before it is proposed.

A batch is stored whole or not at all, so this cannot be left to applying. That checks the result, though, and has the
client send again if it is out of date.
"""

from collections.abc import Generator, Sequence

import trio
from msgspec.structs import replace

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import KeyColumn, SendBatch
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.repeats import CheckedKeys, find_repeats
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime

_KEYS_AT_ONCE = 128


class RepeatedKeys:
    """Finds the repeats in sends. A send claims its keys until it is applied, and others that have them wait."""

    def __init__(self, topics: Topics, dedup_keys: DedupKeys, time: GroupTime) -> None:
        self._topics = topics
        self._dedup_keys = dedup_keys
        self._time = time
        self._claimed: dict[str, set[str]] = {}  # by topic
        self._released = Signal()

    def claim_if_all_new(self, batches: Sequence[SendBatch]) -> bool:
        """Claim the keys if they are few and none is a repeat, which needs no waiting."""
        if sum([len(batch.all_dedup_keys()) for batch in batches]) > _KEYS_AT_ONCE or self._is_claimed(batches):
            return False
        search = self._search(batches)
        try:
            while True:
                next(search)
        except StopIteration as finished:
            if any(checked.repeats for checked in finished.value.values()):
                return False
        self._claim(batches)
        return True

    async def claim(self, batches: Sequence[SendBatch]) -> None:
        while self._is_claimed(batches):
            await self._released.wait()
        self._claim(batches)

    def release(self, batches: Sequence[SendBatch]) -> None:
        for batch in batches:
            if (claimed := self._claimed.get(batch.topic)) is not None:
                claimed.difference_update(batch.all_dedup_keys())
                if not claimed:
                    del self._claimed[batch.topic]
        self._released.fire()

    async def leave_out(self, batches: list[SendBatch], payloads: list[Buffer], slices: TimeSlices) -> bool:
        """Replace each batch that has repeats in its column of keys, and its payload. Tell whether there was one."""
        search = self._search(batches)
        try:
            while True:
                next(search)
                await slices.yield_if_over()
        except StopIteration as finished:
            found: dict[int, CheckedKeys] = finished.value
        left_out = {number: sorted(repeats) for number, (_, repeats) in found.items() if batches[number].key_column}
        if not any(left_out.values()):
            return False

        def repack() -> None:
            for number, indexes in left_out.items():
                if indexes:
                    batches[number], payloads[number] = _without(batches[number], payloads[number], indexes)

        await trio.to_thread.run_sync(repack)
        return True

    def _search(self, batches: Sequence[SendBatch]) -> Generator[None, None, dict[int, CheckedKeys]]:
        return find_repeats(self._topics, self._dedup_keys, batches, self._time.earliest_ms())

    def _is_claimed(self, batches: Sequence[SendBatch]) -> bool:
        return any(
            not self._claimed[batch.topic].isdisjoint(batch.all_dedup_keys())
            for batch in batches
            if batch.topic in self._claimed
        )

    def _claim(self, batches: Sequence[SendBatch]) -> None:
        for batch in batches:
            if keys := batch.all_dedup_keys():
                self._claimed.setdefault(batch.topic, set()).update(keys)


def _without(batch: SendBatch, payload: Buffer, left_out: list[int]) -> tuple[SendBatch, bytes]:
    kept = sorted(set(range(batch.messages)).difference(left_out))
    columns_bytes, data = Unpacked(payload, batch.columns_bytes, 0).reduce_to(kept) if kept else (0, b"")
    reduced = replace(
        batch,
        messages=len(kept),
        columns_bytes=columns_bytes,
        size_bytes=len(data),
        crc=checksum(data),
        key_column=KeyColumn(batch.all_dedup_keys(), left_out),
    )
    return reduced, data
