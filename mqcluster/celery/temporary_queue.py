"""Queues that live in one process: those of remote control, events, replies and broadcast tasks."""

from collections.abc import Callable

from mqcluster import blocking
from mqcluster.celery.bindings import Binding
from mqcluster.celery.feed import Feed


class TemporaryQueue:
    """It reads the topics of the exchanges that it is bound to, from the moment of binding, and stores nothing."""

    def __init__(self, name: str, read: Callable[[Binding], blocking.Subscription]) -> None:
        self.feed = Feed(name)
        self._read = read
        self._readers: dict[Binding, blocking.Subscription] = {}
        self._by_name = Binding(name, exchange="", exchange_type="direct", key=name)
        self._start_reading(self._by_name)

    @property
    def is_broadcast(self) -> bool:
        return any(binding.exchange_type == "fanout" for binding in self._readers)

    def bind(self, binding: Binding) -> None:
        """Celery sends to a queue's name only if it is bound to no exchange, so that reader is spared."""
        self._start_reading(binding)
        self.unbind(self._by_name)

    def unbind(self, binding: Binding) -> None:
        if (reader := self._readers.pop(binding, None)) is not None:
            self.feed.unfollow(reader)

    def _start_reading(self, binding: Binding) -> None:
        if binding not in self._readers:
            reader = self._readers[binding] = self._read(binding)
            self.feed.follow(reader, binding)
