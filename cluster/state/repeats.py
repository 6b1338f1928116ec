"""Which messages of a send repeat a deduplication key. The leader asks before it proposes, and applying asks again."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from mqcluster.cluster.state.commands import SendBatch
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.key_journal import FirstSend, hash_keys
from mqcluster.cluster.state.topics import Topics

# Each key may cost two reads of the disk, and a send may have thousands. So the search yields after this many.
_KEYS_PER_PIECE = 64


class Repeat(NamedTuple):
    """The earlier use of a key."""

    messages: int  # how many it stood for
    first: FirstSend | None  # None if that is in the same send, and so has no receipt yet


class CheckedKeys(NamedTuple):
    """What was found of one batch's keys."""

    hashes: list[bytes]
    repeats: dict[int, Repeat]  # by the key's index


def find_repeats(
    topics: Topics, dedup_keys: DedupKeys, batches: Sequence[SendBatch], now_ms: int
) -> Generator[None, None, dict[int, CheckedKeys]]:
    """Look up the keys of each batch that has any, and whose queue exists. Return them by the batch's index."""
    checked = {}
    new_keys: dict[bytes, Repeat] = {}  # by hash
    keys_in_piece = 0
    for number, batch in enumerate(batches):
        keys = batch.all_dedup_keys()
        if not keys or (topic := topics.find(batch.topic)) is None or batch.queue >= topic.queues:
            continue
        hashes, repeats = checked[number] = CheckedKeys([], {})
        in_this_send = Repeat(batch.messages_per_key(), None)
        for start in range(0, len(keys), _KEYS_PER_PIECE):
            some = keys[start : start + _KEYS_PER_PIECE]
            hashes += hash_keys(topic.id, some)
            for index, first in dedup_keys.find(topic.id, some, hashes[start:], now_ms).items():
                repeats[start + index] = Repeat(first.messages, first)
            if (keys_in_piece := keys_in_piece + len(some)) >= _KEYS_PER_PIECE:
                keys_in_piece = 0
                yield
        for index, hashed in enumerate(hashes):
            if hashed in new_keys:
                repeats[index] = new_keys[hashed]
            elif index not in repeats:
                new_keys[hashed] = in_this_send
    return checked
