"""Adding a chunk of messages to the requests that are open, without a step in Python for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mqcluster.client.producer.batches import Batch, SendRequest
from mqcluster.client.producer.chunks import Chunk
from mqcluster.client.producer.sender import Sender
from mqcluster.client.routing.queue_choice import Route
from mqcluster.protocol.batch import ATTRIBUTE_FIELDS
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.sharding import queues_for_keys


class Joined(NamedTuple):
    """The first so many messages of a chunk were added, and the last of them is at the end of this batch."""

    messages: int
    last_batch: Batch


def join_chunk(sender: Sender, topic: str, chunk: Chunk, previous: Batch) -> Joined:
    """Add as many of the first messages as the open requests take. `previous` took the message before them.

    A request with any room takes them all, since finding out how many fit would cost more than it saves. But a
    client that is slowed for its quota keeps its requests small, and goes by the messages' mean size.
    """
    route = sender.known_route(topic)
    if route is None or not chunk.bodies:
        return Joined(0, previous)
    if chunk.shard_keys is None and chunk.dedup_keys is None:
        return _join_round_robin(sender, topic, chunk, previous)
    slot_indexes = _slot_indexes(sender, route, chunk)
    indexes_by_slot: dict[int, list[int]] = {slot: [] for slot in dict.fromkeys(slot_indexes)}
    requests: dict[str, SendRequest] = {}  # by broker group
    count = len(slot_indexes)
    for slot in indexes_by_slot:  # in the order of their first messages
        name, _ = route.slots[slot]
        if name not in requests:
            if (request := sender.open_request(route, name)) is None:
                count = min(count, slot_indexes.index(slot))
                break
            requests[name] = request
            count = min(count, _how_many_fit(chunk, request))
    for index, slot in enumerate(slot_indexes[:count]):
        indexes_by_slot[slot].append(index)
    last_batch = previous
    for slot, indexes in indexes_by_slot.items():
        if indexes:
            name, queue = route.slots[slot]
            batch = requests[name].shared_batch(topic, queue, None, deduplicated=chunk.dedup_keys is not None)
            _extend(batch, chunk.select(indexes))
            if indexes[-1] == count - 1:
                last_batch = batch
    return Joined(count, last_batch)


def _join_round_robin(sender: Sender, topic: str, chunk: Chunk, previous: Batch) -> Joined:
    if sender.unkeyed_batches.get(topic) is not previous:
        return Joined(0, previous)
    chunk = chunk.part(0, max(0, previous.limit - len(previous.bodies)))
    if count := _how_many_fit(chunk, previous.request):
        _extend(previous, chunk.part(0, count))
    return Joined(count, previous)


def _slot_indexes(sender: Sender, route: Route, chunk: Chunk) -> list[int]:
    """Return the place of each message's queue among the route's. Those without a key all take the next turn."""
    keys: Sequence[str | None] = chunk.shard_keys or chunk.dedup_keys or ()
    if all(keys):
        return queues_for_keys(keys, len(route.slots))  # type: ignore[arg-type]
    if chunk.dedup_keys is not None:
        either = [other if key is None else key for key, other in zip(keys, chunk.dedup_keys, strict=True)]
        return queues_for_keys(either, len(route.slots))
    turn = route.slots.index(route.next_slot(sender.is_up))
    route.advance()
    indexes = queues_for_keys([key or "" for key in keys], len(route.slots))
    return [turn if key is None else index for key, index in zip(keys, indexes, strict=True)]


def _how_many_fit(chunk: Chunk, request: SendRequest) -> int:
    """Count the first messages that the request could take, if they all went there."""
    count = len(chunk.bodies) if request.room_bytes > 0 else 0
    if count and request.group.is_slowed:
        count = min(count, count * request.room_bytes // chunk.size_bytes)
    if chunk.dedup_keys is not None:
        count = min(count, request.room_for_dedup_keys)
    limit_bytes = request.group.max_body_bytes
    if limit_bytes < MAX_BODY_BYTES:
        count = next((index for index in range(count) if len(chunk.bodies[index]) > limit_bytes), count)
    return count


def _extend(batch: Batch, chunk: Chunk) -> None:
    if chunk.has_attributes:
        values: list[Any] = [None] * (len(chunk.bodies) * ATTRIBUTE_FIELDS)
        for field, column in enumerate((chunk.tags, chunk.keys, chunk.shard_keys)):
            if column is not None:
                values[field::ATTRIBUTE_FIELDS] = column
        batch.pad_attributes()
        batch.attribute_values += values
    batch.bodies += chunk.bodies
    batch.request.room_bytes -= chunk.size_bytes
    if chunk.dedup_keys is not None:
        batch.dedup_keys += chunk.dedup_keys
        batch.request.count_dedup_keys(len(chunk.dedup_keys))
