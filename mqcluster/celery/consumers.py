"""What a channel does with a queue's messages, for each kind of queue."""

from collections.abc import Callable
from dataclasses import dataclass

from kombu.message import Message

from mqcluster.celery.feed import MOST_HELD, Delivery, Feed


@dataclass(eq=False)
class Consumer:
    """A consumer of a temporary queue, which is only in this process's memory, and outlives it."""

    feed: Feed
    callback: Callable[[Message], object]
    no_ack: bool

    def acknowledge(self, delivery: Delivery) -> None:
        self.feed.finish_one()

    def requeue(self, delivery: Delivery) -> None:
        self.feed.put_back(delivery)

    def reject(self, delivery: Delivery) -> None:
        self.feed.finish_one()

    def set_prefetch(self, prefetch_count: int) -> None:
        """Other consumers have their own copies, so it keeps nothing from them by reading ahead."""

    def cancel(self) -> None:
        """Deliver no more. What has been delivered can still be acknowledged, until `close`."""

    def close(self) -> None:
        """Give back what has not been acknowledged."""


class WorkConsumer(Consumer):
    """A consumer of a work queue. Its feed is a member of the queue's consumer group."""

    def acknowledge(self, delivery: Delivery) -> None:
        delivery.message.ack()
        self.feed.finish_one()

    def requeue(self, delivery: Delivery) -> None:
        """It uses up a retry, so a task that kills every worker ends as a dead letter."""
        delivery.message.retry("the worker put it back in the queue", delay=0)
        self.feed.finish_one()

    def reject(self, delivery: Delivery) -> None:
        delivery.message.reject("the worker rejected it")
        self.feed.finish_one()

    def set_prefetch(self, prefetch_count: int) -> None:
        self.feed.set_limit(min(prefetch_count or MOST_HELD, MOST_HELD))  # 0 is AMQP's "no limit"

    def cancel(self) -> None:
        self.feed.set_limit(0)
        self.feed.wake = self._release_waiting
        self._release_waiting()

    def close(self) -> None:
        self.feed.close()

    def _release_waiting(self) -> None:
        for delivery in self.feed.clear():
            delivery.message.release()
