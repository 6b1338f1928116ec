"""Which queues get what is published to an exchange."""

import json
import re
import threading
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from mqcluster import blocking
from mqcluster.protocol.util.clock import current_clock

ROUTING_KEY_PROPERTY = "routing_key"
_FRESH_S = 1.0
_WILDCARDS = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}


class Binding(NamedTuple):
    """A queue's wish for those of an exchange's messages whose routing keys match `key`."""

    queue: str
    exchange: str
    exchange_type: str
    key: str

    def matches(self, routing_key: str) -> bool:
        if self.exchange_type == "topic":
            return _topic_pattern(self.key).fullmatch(f".{routing_key}") is not None
        return self.exchange_type == "fanout" or routing_key == self.key

    @property
    def broker_filter(self) -> str | None:
        """A filter that passes every message that matches, and few others."""
        if self.exchange_type == "fanout":
            return None
        words = self.key.split(".")
        start = ".".join(takewhile(lambda word: word not in _WILDCARDS, words))
        quoted = start.replace("'", "''")
        return f"{ROUTING_KEY_PROPERTY} LIKE '{quoted}%'"


@lru_cache(maxsize=1024)
def _topic_pattern(key: str) -> re.Pattern[str]:
    """AMQP's `*` is one word, and `#` any number. The pattern expects a dot before each word."""
    return re.compile("".join(_WILDCARDS.get(word, re.escape(f".{word}")) for word in key.split(".")))


class BindingTable:
    """The work queues' bindings. They are kept in a topic, since a sender routes by those that a worker declared."""

    def __init__(self, client: blocking.Client, topic: str) -> None:
        self._client = client
        self._topic = topic
        self._lock = threading.Lock()
        self._bindings: frozenset[Binding] = frozenset()
        self._changes_read = 0
        self._read_at = -_FRESH_S

    def add(self, binding: Binding) -> None:
        if binding not in self._current():
            self._change("bind", binding)

    def remove(self, binding: Binding) -> None:
        if binding in self._current():
            self._change("unbind", binding)

    def of_queue(self, queue: str) -> list[Binding]:
        return [binding for binding in self._current() if binding.queue == queue]

    def queues(self, exchange: str, routing_key: str, *, up_to_date: bool = False) -> set[str]:
        """Return the queues that match. Unless `up_to_date`, another process's change may take a second to count."""
        is_fresh = current_clock().monotonic() - self._read_at < _FRESH_S
        bindings = self._bindings if is_fresh and not up_to_date else self._current()
        return {each.queue for each in bindings if each.exchange == exchange and each.matches(routing_key)}

    def _change(self, action: str, binding: Binding) -> None:
        # One shard key keeps the changes in one order, however many broker groups there are.
        self._client.send(self._topic, json.dumps(binding._asdict()), tag=action, shard_key="bindings")
        self._current()

    def _current(self) -> frozenset[Binding]:
        with self._lock:
            stored = sum(self._client.admin.topic(self._topic).end_offsets)
            if stored != self._changes_read:
                self._bindings = self._replay()
                self._changes_read = stored
            self._read_at = current_clock().monotonic()
            return self._bindings

    def _replay(self) -> frozenset[Binding]:
        bindings: set[Binding] = set()
        with self._client.subscribe(self._topic, idle=0) as changes:
            for change in changes:
                apply = bindings.add if change.tag == "bind" else bindings.discard
                apply(Binding(**json.loads(change.body)))
        return frozenset(bindings)
