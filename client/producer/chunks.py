"""The arguments of `put_many`, checked a chunk at a time by loops that all run in C."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypedDict

from mqcluster.client.producer.batches import MESSAGE_COST_BYTES
from mqcluster.client.producer.records import Body, Record, make_record
from mqcluster.protocol.batch import ITEM_BYTES, NO_ATTRIBUTES
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import KIB, MAX_KEY_BYTES, check_body_size

CHUNK_MESSAGES = 1024
_CHUNK_BYTES = 512 * KIB
# A message with a longer tag or key, or with more keys, is checked by itself. These keep the rest within every limit.
_LONGEST_TEXT_BYTES = MAX_KEY_BYTES
_MOST_KEYS = 16


class ManyOptions(TypedDict, total=False):
    """What `put_many` takes besides the bodies. Each list has a value, or None, for every body."""

    tags: Sequence[str | None] | None
    keys: Sequence[Sequence[str] | None] | None
    shard_keys: Sequence[str | None] | None
    dedup_keys: Sequence[str | None] | None


class Chunk(NamedTuple):
    """Checked messages, as columns. A column is None if no message has a value. All or none have a `dedup_key`."""

    bodies: Sequence[bytes]
    tags: Sequence[str | None] | None = None
    keys: Sequence[tuple[str, ...] | None] | None = None
    shard_keys: Sequence[str | None] | None = None
    dedup_keys: Sequence[str] | None = None
    extra_bytes: int = MESSAGE_COST_BYTES  # what each counts as, besides its body

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.bodies)) + len(self.bodies) * self.extra_bytes

    @property
    def has_attributes(self) -> bool:
        return self.tags is not None or self.keys is not None or self.shard_keys is not None

    def part(self, start: int, stop: int | None = None) -> "Chunk":
        return self._each_column(itemgetter(slice(start, stop)))

    def select(self, indexes: Sequence[int]) -> "Chunk":
        if len(indexes) == 1:  # for which `itemgetter` would give no tuple
            return self.part(indexes[0], indexes[0] + 1)
        return self._each_column(itemgetter(*indexes))

    def _each_column(self, take: Any) -> "Chunk":
        return Chunk._make([*[column and take(column) for column in self[:-1]], self.extra_bytes])

    def start_within_size(self) -> "Chunk":
        """Return some of the first messages, which are about as large as a request at most, or else just one."""
        chunk = self
        while len(chunk.bodies) > 1 and (size_bytes := chunk.size_bytes) > _CHUNK_BYTES:
            chunk = chunk.part(0, max(1, len(chunk.bodies) * _CHUNK_BYTES // size_bytes))
        return chunk

    def record(self, index: int) -> Record:
        body = self.bodies[index]
        tag, keys, shard_key, dedup_key = [_value(column, index) for column in self[1:-1]]
        attributes = (tag, keys, shard_key, None) if self.has_attributes else NO_ATTRIBUTES
        return body, attributes, len(body) + self.extra_bytes, None, dedup_key, None


def _value(column: Sequence[Any] | None, index: int) -> Any:
    return None if column is None else column[index]


def check_many(bodies: Sequence[Body], options: ManyOptions) -> Iterator[Chunk | Record]:
    """Yield the messages in chunks. Unusual ones come one by one, and one that is wrong raises in its turn."""
    lists = _check_lists(bodies, **options)
    columns = [each if each is None or type(each) is list else list(each) for each in (bodies, *lists)]
    start = 0
    while start < len(bodies):
        stop = start + CHUNK_MESSAGES
        some = [None if column is None else column[start:stop] for column in columns]
        if (chunk := _as_chunk(*some)) is not None:
            yield from _within_size(chunk)
        else:
            rows = zip(*[column or repeat(None) for column in some], strict=False)
            for body, tag, keys, shard_key, dedup_key in rows:
                yield make_record(body, tag, keys, shard_key, {"dedup_key": dedup_key})
        start = stop


def as_puts(bodies: Sequence[Body], options: ManyOptions) -> Iterator[dict[str, Any]]:
    """Return for each body the arguments of the `put` that would do the same."""
    lists = [repeat(None) if each is None else each for each in _check_lists(bodies, **options)]
    names = ("body", "tag", "keys", "shard_key", "dedup_key")
    return (dict(zip(names, row, strict=True)) for row in zip(bodies, *lists, strict=False))


def _check_lists(
    bodies: Any, *, tags: Any = None, keys: Any = None, shard_keys: Any = None, dedup_keys: Any = None
) -> list[Sequence[Any] | None]:
    if isinstance(bodies, Body) or not isinstance(bodies, Sequence):
        raise InvalidRequest("put_many takes a list of bodies. To send one, use put.")
    count = len(bodies)
    lists: Mapping[str, Any] = {"tags": tags, "keys": keys, "shard_keys": shard_keys, "dedup_keys": dedup_keys}
    for name, values in lists.items():
        if values is None:
            continue
        if isinstance(values, Body) or not isinstance(values, Sequence):
            raise InvalidRequest(f"{name} must be a list with a value for each body, not {type(values).__name__}.")
        if len(values) != count:
            raise InvalidRequest(
                f"{name} has {len(values):,} values for {count:,} bodies. Give one for each, or None where it has none."
            )
    return list(lists.values())


def _as_chunk(bodies: Any, tags: Any, keys: Any, shard_keys: Any, dedup_keys: Any) -> Chunk | None:
    """Return None unless every message is plainly right."""
    try:
        body_types = set(map(type, bodies))
        if body_types == {str}:
            bodies = list(map(str.encode, bodies))
        elif body_types != {bytes}:
            return None
        tags, shard_keys, dedup_keys = map(_unless_blank, (tags, shard_keys, dedup_keys))
        extra_bytes = MESSAGE_COST_BYTES + sum(map(_longest_bytes, (tags, shard_keys, dedup_keys)))
        if (keys := _unless_blank(keys)) is not None:
            if not set(map(type, keys)) <= {list, tuple, NoneType}:
                return None
            keys = [tuple(each) if each else None for each in keys]
            each_key = list(chain.from_iterable(filter(None, keys)))
            most_keys = max(map(len, filter(None, keys)), default=0)
            if most_keys > _MOST_KEYS or None in each_key:
                return None
            extra_bytes += most_keys * _longest_bytes(each_key)
    except ValueError:  # which a text that is not valid Unicode raises too
        return None
    if dedup_keys is not None and not all(dedup_keys):
        return None
    if tags or keys or shard_keys:
        extra_bytes += len(NO_ATTRIBUTES) * ITEM_BYTES
    return Chunk(bodies, tags, keys, shard_keys, dedup_keys, extra_bytes)


def _unless_blank(values: Sequence[Any] | None) -> Sequence[Any] | None:
    if values is None or (values[0] is None and values.count(None) == len(values)):
        return None
    return values


def _longest_bytes(values: Sequence[Any] | None) -> int:
    """Return a bound on the encoded size of each value. Raise `ValueError` unless each is None or a short text."""
    if not values:
        return 0
    types = set(map(type, values))
    if not types <= {str, NoneType}:
        raise ValueError("a value is not text")
    texts = list(filter(None, values)) if NoneType in types else values
    size_bytes = max(map(len, texts if "".join(texts).isascii() else map(str.encode, texts)), default=0)
    if size_bytes > _LONGEST_TEXT_BYTES:
        raise ValueError("a value is long")
    return size_bytes + ITEM_BYTES


def _within_size(chunk: Chunk) -> Iterator[Chunk | Record]:
    while chunk.bodies:
        part = chunk.start_within_size()
        if len(part.bodies) == 1:
            check_body_size(len(part.bodies[0]))
            yield part.record(0)
        else:
            yield part
        chunk = chunk.part(len(part.bodies))
