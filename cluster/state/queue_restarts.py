"""How a resized topic's queues start afresh for all its subscriptions, without a write for each of them."""

import struct
from typing import NamedTuple

from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.storage.state import MANY_CACHED_ROWS, Store

_KEY = struct.Struct(">IH")  # topic id, queue


class QueueRestart(NamedTuple):
    """When a queue was last added or taken away. It stands in for the rows of the subscriptions of that time."""

    last_id: int  # those subscriptions' ids are no higher than this
    epoch: int  # a lease from an earlier epoch is void. It is the entry's address, which no epoch has reached
    offset: int  # the queue's end then, where a subscription that has acknowledged nothing in it starts


class QueueRestarts:
    """The table of restarts."""

    def __init__(self, store: Store) -> None:
        self._rows = store.table(b"Q", QueueRestart, MANY_CACHED_ROWS)

    def find(self, subscription: Subscription, queue: int) -> QueueRestart | None:
        restart = self._rows.get(_KEY.pack(subscription.topic_id, queue))
        return restart if restart is not None and subscription.id <= restart.last_id else None

    def put(self, topic_id: int, queue: int, restart: QueueRestart) -> None:
        self._rows.put(_KEY.pack(topic_id, queue), restart)

    def delete_topic(self, topic_id: int) -> None:
        low = _KEY.pack(topic_id, 0)
        high = _KEY.pack(topic_id + 1, 0)
        if self._rows.first(low, high) is not None:
            self._rows.clear(low, high)
