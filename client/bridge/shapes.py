"""The parts of a bridged subscription and transaction that never wait."""

from collections.abc import Callable
from itertools import islice

from mqcluster.client.bridge.jobs import Held, Job
from mqcluster.client.consumer.hand_off import Lending, available
from mqcluster.client.message import Message
from mqcluster.client.producer.transactions import Transaction
from mqcluster.protocol.errors import InvalidRequest


class SubscriptionBase:
    def __init__(self, held: Held[Lending]) -> None:
        self._held, self._lending = held, held.opened.result()

    @property
    def topic_exists(self) -> bool:
        """False while it waits for the topic to be created."""
        return self._lending.subscription.topic_exists

    @property
    def member_id(self) -> str | None:
        """The name under which its group lists it."""
        return self._lending.subscription.member_id

    def _take(self, limit: int) -> list[Message]:
        return [] if self._held.bridge.forked else list(islice(available(self._lending), max(limit, 1)))

    def _refill(self) -> Job[bool]:
        return self._held.bridge.call(self._lending.refill)

    def _commit(self) -> Job[None]:
        return self._held.bridge.call(self._lending.subscription.commit)


class TransactionBase:
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    def __init__(self, begin: Callable[[], Held[Transaction]]) -> None:
        self.id = ""  # which is also the message's
        self._begin, self._left_alone = begin, False
        self._held: Held[Transaction] | None = None

    def _begun(self) -> Held[Transaction]:
        if self._held is None:
            raise InvalidRequest("this transaction has not begun. Enter its `with` block first.")
        return self._held

    def _decide(self, *, commit: bool) -> Job[None]:
        self.defer()  # so that leaving the block cannot commit it, even if this call is interrupted
        transaction = self._begun().opened.value
        return self._begun().bridge.call(transaction.commit if commit else transaction.rollback)

    def defer(self) -> None:
        """Leave the decision to the back-check, or to a later `commit` or `rollback`."""
        self._begun().opened.value.defer()
        self._left_alone = True

    def _check_committed(self, error: object) -> None:
        if error is None and not self._left_alone:
            self._begun().check_whole("the transaction is left to the back-check")
