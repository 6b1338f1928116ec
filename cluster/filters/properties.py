"""The properties that an SQL filter sees: a message's own, and those that RocketMQ's consumers find on it."""

from collections.abc import Mapping
from itertools import repeat

from mqcluster.protocol.batch import Columns
from mqcluster.protocol.rocketmq_groups import (
    KEYS,
    ROCKETMQ_PROPERTY,
    SHARD_KEY,
    STAMPED_PROPERTIES,
    UNIQUE_KEY,
    native_unique_key,
    read_stamp,
    split_properties,
)

# These are stored apart from a message's own properties.
_DERIVED = frozenset((KEYS, SHARD_KEY, UNIQUE_KEY, *STAMPED_PROPERTIES))


def visible_properties(columns: Columns, count: int, names: frozenset[str]) -> list[Mapping[str, str]]:
    """Return each message's properties, for a filter that reads these names. Its own win over derived ones."""
    rows = _own_properties(columns, count)
    if names.isdisjoint(_DERIVED):
        return rows
    messages = zip(rows, columns.keys or repeat(None), columns.shard_keys or repeat(None), strict=False)
    return [{**_derived(own, keys, shard_key), **own} for own, keys, shard_key in messages]


def with_unique_keys(columns: Columns, count: int, group_id: str, first_id: int) -> Columns:
    """Give native producers' messages the id that RocketMQ's consumers know them by, which is not stored."""
    positions = columns.ids or range(first_id, first_id + count)
    rows = _own_properties(columns, count)
    named = [
        row if ROCKETMQ_PROPERTY in row else {UNIQUE_KEY: native_unique_key(group_id, position), **row}
        for row, position in zip(rows, positions, strict=True)
    ]
    return columns._replace(properties=named)


def _own_properties(columns: Columns, count: int) -> list[Mapping[str, str]]:
    return [row or {} for row in columns.properties or repeat(None, count)]


def _derived(own: Mapping[str, str], keys: tuple[str, ...] | None, shard_key: str | None) -> dict[str, str]:
    """Return the properties that RocketMQ makes of a message's stamp, keys and shard key."""
    derived = {UNIQUE_KEY: ""}  # every message has one
    if (stamp := read_stamp(own)) is not None:
        unique_key, *_, system = stamp
        derived = {**split_properties(system), UNIQUE_KEY: unique_key}
    if keys:
        derived[KEYS] = " ".join(keys)
    if shard_key:
        derived[SHARD_KEY] = shard_key
    return derived
