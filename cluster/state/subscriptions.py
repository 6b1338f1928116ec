"""Consumer groups and their subscriptions.

A subscription is one reading of a topic: a whole group's, or one broadcast member's. Its id comes from the same counter
as topic ids, because its retries are queues in the same index.

A topic may have any number of subscriptions, so no change to it rewrites them all. A subscription has as many queues as
its topic has now, and is gone as soon as its topic is. The rows are deleted later.
"""

import shlex
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from mqcluster.cluster.state.retry_policy import RetryPolicy
from mqcluster.cluster.state.shrinking import ShrinkMarks
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.auth.quotas import Counted
from mqcluster.protocol.errors import Conflict, NotFound
from mqcluster.protocol.groups import TAGS, TEMPORARY_PREFIX, is_retries, queue_of
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.state import Store

FilterSpelling = tuple[str, str]  # the kind of filter, and its text

_ID = struct.Struct(">I")


class Subscription(NamedTuple):
    """That a group, or one broadcast member of it, reads a topic."""

    id: int
    group: str
    topic: str
    broadcast: str
    topic_id: int
    queues: int  # in the stored row: how many queues its count of retries covers
    filter: FilterSpelling | None = None  # None until a member or an operator gives one
    started: bool = False  # whether it has offsets
    previous_filter: FilterSpelling | None = None  # members that bring it may still join, as in a rolling deploy

    @property
    def temporary_member(self) -> str | None:
        """The id of the broadcast member with whose connection it ends, if it is such a one's."""
        return self.broadcast.removeprefix(TEMPORARY_PREFIX) if self.broadcast.startswith(TEMPORARY_PREFIX) else None

    @property
    def topic_key(self) -> bytes:
        """Its key among the subscriptions in order of topic."""
        return _ID.pack(self.topic_id) + _ID.pack(self.id)

    def place(self, stream: int) -> tuple[int, int]:
        """Return the (topic id, queue) that a stream is indexed under."""
        return self.id if is_retries(stream) else self.topic_id, queue_of(stream)

    def with_filter(self, filter_: FilterSpelling | None) -> "Subscription":
        return self if filter_ == self.filter else self._replace(filter=filter_, previous_filter=self.filter)

    def check_member(self, wanted: FilterSpelling) -> None:
        if wanted != self.previous_filter:
            self.check_filter(wanted)

    def check_filter(self, wanted: FilterSpelling) -> None:
        if self.filter not in (None, wanted):
            assert self.filter is not None
            kind, text = wanted
            option = "--tags" if kind == TAGS else "--where"
            command = shlex.join(["mqcluster", "group", "update", self.group, "--topic", self.topic, option, text])
            raise Conflict(
                f"group {self.group!r} reads {self.topic!r} with {_describe(self.filter)}, but this member asks for "
                f"{_describe(wanted)}. Members of a group share its messages, so they need the same filter. Use "
                f"another group, or change this one: {command}"
            )


class SubscriptionChanged(Effect):
    """A subscription was saved or deleted."""

    subscription_id: int


class GroupSettingsChanged(Effect):
    """A group's settings, or one of its subscriptions, were saved."""


class Subscriptions:
    """The tables of groups and of subscriptions."""

    def __init__(self, store: Store, topics: Topics, effects: Effects) -> None:
        self._effects = effects
        self._topics = topics
        self.shrink_marks = ShrinkMarks(store)
        self._groups = store.table(b"g", RetryPolicy)
        self._subscriptions = store.table(b"f", Subscription)
        self._by_name = store.table(b"F", int)  # group, topic, broadcast member -> id
        self._by_topic = store.table(b"T", bool)  # topic id, subscription id
        topics.owners.register(Counted.GROUP, lambda group: self.find_settings(group) is not None)

    def find_settings(self, group: str) -> RetryPolicy | None:
        return self._groups.get(group.encode())

    def settings(self, group: str) -> RetryPolicy:
        if (settings := self.find_settings(group)) is None:
            raise no_such_group(group)
        return settings

    def groups_after(self, name: str, limit: int) -> list[str]:
        rows = self._groups.scan(name.encode() + b"\0")
        return [key.decode() for key, _ in islice(rows, limit)]

    def get(self, subscription_id: int) -> Subscription | None:
        row = self._subscriptions.get(_ID.pack(subscription_id)) if subscription_id < 2**32 else None
        if row is None or (topic := self._topics.find(row.topic)) is None or topic.id != row.topic_id:
            return None
        return row if row.queues == topic.queues else row._replace(queues=topic.queues)

    def find(self, group: str, topic: str, broadcast: str) -> Subscription | None:
        return self.get(self._by_name.get(_name_key(group, topic, broadcast)) or 0)

    def of_group(self, group: str) -> list[Subscription]:
        return list(self.of_group_after(group))

    def of_group_after(self, group: str, topic: str = "", broadcast: str = "") -> Iterator[Subscription]:
        """Yield the subscriptions that follow one, in order of topic and then of broadcast member."""
        rows = self._by_name.scan(_name_key(group, topic, broadcast) + b"\0", group.encode() + b"\1")
        return filter(None, (self.get(subscription_id) for _, subscription_id in rows))

    def of_group_in(self, group: str, topic: str) -> list[Subscription]:
        rows = self._by_name.scan(_name_key(group, topic, ""), f"{group}\0{topic}\1".encode())
        return list(filter(None, (self.get(subscription_id) for _, subscription_id in rows)))

    def first_of_group(
        self, group: str, is_wanted: Callable[[str], bool], unwanted_prefixes: Sequence[str] = ()
    ) -> Subscription | None:
        """Return the group's first subscription to a topic whose name is wanted.

        Of other topics it reads only keys, and skips their broadcast members. It skips all with an unwanted prefix.
        """
        low = group.encode() + b"\0"
        last_unwanted = None
        while True:
            for key, subscription_id in self._by_name.scan(low, group.encode() + b"\1"):
                group_and_topic, _, _ = key.rpartition(b"\0")
                if group_and_topic == last_unwanted:
                    low = group_and_topic + b"\1"
                    break
                topic = group_and_topic.partition(b"\0")[2].decode()
                if prefix := next(filter(topic.startswith, unwanted_prefixes), None):
                    low = f"{group}\0{prefix}".encode() + b"\xff"
                    break
                if not is_wanted(topic):
                    last_unwanted = group_and_topic
                elif (subscription := self.get(subscription_id)) is not None:
                    return subscription
            else:
                return None

    def has_any(self, group: str) -> bool:
        return any(self.of_group_after(group))

    def of_topic(self, topic_id: int) -> list[Subscription]:
        return self.subscriptions_after(b"", topic_id, None)

    def of_topic_after(self, topic_id: int, subscription_id: int, limit: int | None) -> list[Subscription]:
        return self.subscriptions_after(_ID.pack(topic_id) + _ID.pack(subscription_id), topic_id, limit)

    def subscriptions_after(self, topic_key: bytes, topic_id: int | None, limit: int | None) -> list[Subscription]:
        """Return a page of one topic's subscriptions, or of all."""
        low, high = (b"", None) if topic_id is None else (_ID.pack(topic_id), _ID.pack(topic_id + 1))
        rows = self._by_topic.scan(max(low, topic_key + b"\0"), high)
        return list(islice(filter(None, (self.get(int.from_bytes(key[_ID.size :])) for key, _ in rows)), limit))

    def left_by(self, topic_id: int, limit: int | None) -> list[Subscription]:
        """Return some of the subscriptions that a deleted topic has left behind."""
        rows = islice(self._by_topic.scan(_ID.pack(topic_id), _ID.pack(topic_id + 1)), limit)
        return [self._subscriptions[key[_ID.size :]] for key, _ in rows]

    def forget_up_to(self, last: Subscription) -> None:
        """Say that its topic has no subscription left up to this one. That spares later scans the deleted rows."""
        self._by_topic.clear(_ID.pack(last.topic_id), last.topic_key + b"\0")

    def configure(self, group: str, max_retries: int | None, retry_delays_ms: tuple[int, ...] | None) -> None:
        """Create the group if it is new, and change the settings that are given."""
        before = self.find_settings(group) or RetryPolicy()
        max_retries = before.max_retries if max_retries is None else max_retries
        self.set_settings(group, RetryPolicy(max_retries, retry_delays_ms or before.retry_delays_ms))

    def set_settings(self, group: str, settings: RetryPolicy) -> None:
        self._groups.put(group.encode(), settings)
        self._effects.append(GroupSettingsChanged())

    def ensure(self, group: str, topic_name: str, broadcast: str) -> Subscription:
        subscription = self.find(group, topic_name, broadcast)
        if subscription is None:
            topic = self._topics.get(topic_name)
            subscription = Subscription(self._topics.new_id(), group, topic_name, broadcast, topic.id, topic.queues)
            self.configure(group, None, None)
            self._by_name.put(_name_key(group, topic_name, broadcast), subscription.id)
            self._by_topic.put(subscription.topic_key, True)
            self.save(subscription)
        return subscription

    def save(self, subscription: Subscription) -> Subscription:
        stored = self._subscriptions.get(_ID.pack(subscription.id)) or subscription
        self._subscriptions.put(_ID.pack(subscription.id), subscription._replace(queues=stored.queues))
        self.shrink_marks.remove(subscription.topic_id)
        self._effects.append(GroupSettingsChanged())
        self._effects.append(SubscriptionChanged(subscription.id))
        return subscription

    def counted_queues(self, subscription: Subscription) -> int:
        """Return how many queues the subscription's stored count of retries covers."""
        return self._subscriptions[_ID.pack(subscription.id)].queues

    def set_counted_queues(self, subscription: Subscription, queues: int) -> None:
        key = _ID.pack(subscription.id)
        self._subscriptions.put(key, self._subscriptions[key]._replace(queues=queues))

    def delete(self, subscription: Subscription) -> None:
        self._subscriptions.delete(_ID.pack(subscription.id))
        name_key = _name_key(subscription.group, subscription.topic, subscription.broadcast)
        if self._by_name.get(name_key) == subscription.id:  # a new topic of that name may have a subscription by now
            self._by_name.delete(name_key)
        self.shrink_marks.remove(subscription.topic_id)
        self._by_topic.delete(subscription.topic_key)
        self._effects.append(SubscriptionChanged(subscription.id))

    def delete_group(self, group: str) -> None:
        self._groups.delete(group.encode())
        self._topics.owners.release(Counted.GROUP, group)
        self._effects.append(GroupSettingsChanged())


def _name_key(group: str, topic: str, broadcast: str) -> bytes:
    return f"{group}\0{topic}\0{broadcast}".encode()


def _describe(spelling: FilterSpelling) -> str:
    kind, text = spelling
    return f"tags {text!r}" if kind == TAGS else f"the condition {text!r}"


def no_such_group(group: str) -> NotFound:
    return NotFound(f"there is no consumer group {group!r}. To see those that exist, run: mqcluster group list")
