"""Messages on their way from subscriptions, which block, to kombu's loop, which must not."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mqcluster import blocking
from mqcluster.celery.bindings import Binding
from mqcluster.celery.envelope import Envelope

logger = logging.getLogger("mqcluster.celery")

MOST_HELD = 10_000


class Delivery(NamedTuple):
    """A message that has arrived, and what it holds."""

    message: blocking.Message
    envelope: Envelope


class Feed:
    """A buffer that one thread for each subscription fills, while fewer than `limit` messages are unfinished."""

    def __init__(self, queue: str, limit: int = MOST_HELD) -> None:
        self.queue = queue
        self.wake: Callable[[], None] = lambda: None  # is called when there is something to take
        self._limit = limit
        self._unfinished = 0
        self._changed = threading.Condition()
        self._waiting: deque[Delivery] = deque()
        self._subscriptions: set[blocking.Subscription] = set()
        self._error: Exception | None = None

    def follow(self, subscription: blocking.Subscription, binding: Binding | None = None) -> None:
        """Take over the subscription. With a `binding` it reads an exchange, and only what matches is kept."""
        self._subscriptions.add(subscription)
        name = f"mqcluster feed of {self.queue}"
        threading.Thread(target=self._fill, args=(subscription, binding), name=name, daemon=True).start()

    def unfollow(self, subscription: blocking.Subscription) -> None:
        with self._changed:
            self._subscriptions.remove(subscription)
            self._changed.notify_all()
        subscription.close()

    def close(self) -> None:
        for subscription in list(self._subscriptions):
            self.unfollow(subscription)

    def set_limit(self, limit: int) -> None:
        with self._changed:
            self._limit = limit
            self._changed.notify_all()

    def take(self) -> Delivery | None:
        """Return the next message, if there is one. Raises what ended a subscription."""
        if self._error is not None:
            raise self._error
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def put_back(self, delivery: Delivery) -> None:
        self._waiting.appendleft(delivery)
        self.wake()

    def finish_one(self) -> None:
        """Make room in the place of a message that was taken."""
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    def clear(self) -> list[Delivery]:
        """Remove the messages that wait, and return them."""
        with self._changed:
            removed = list(self._waiting)
            self._waiting.clear()
            self._unfinished -= len(removed)
            self._changed.notify_all()
        return removed

    def count(self) -> int:
        return len(self._waiting)

    def _fill(self, subscription: blocking.Subscription, binding: Binding | None) -> None:
        try:
            while (room := self._wait_for_room(subscription)) and (messages := subscription.receive(room)):
                deliveries = [delivery for message in messages if (delivery := _unpack(message, binding))]
                with self._changed:
                    self._unfinished += len(deliveries)
                    self._waiting.extend(deliveries)
                self.wake()
        except Exception as error:  # noqa: BLE001 - `take` raises it
            if subscription in self._subscriptions:
                self._error = error
                self.wake()

    def _wait_for_room(self, subscription: blocking.Subscription) -> int:
        """Return how many more messages it may take, or 0 once the subscription is no longer followed."""
        with self._changed:
            while subscription in self._subscriptions:
                if self._unfinished < self._limit:
                    return self._limit - self._unfinished
                self._changed.wait()
        return 0


def _unpack(message: blocking.Message, binding: Binding | None) -> Delivery | None:
    """Return None for a message that is not for this queue, or that cannot be read."""
    try:
        envelope = Envelope.decode(message.body)
    except ValueError as error:
        logger.error("passing over message %s of %s, since %s", message.id, message.topic, error)
        if binding is None:
            message.reject(error)
        return None
    return Delivery(message, envelope) if binding is None or binding.matches(envelope.routing_key) else None
