"""What the asyncio and blocking `Subscription` and `Transaction` share: everything but the waiting."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice

from mqcluster.client.bridge.trio_thread import Job, RemoteBlock
from mqcluster.client.consumer.hand_off import HandOff, available, refill_within
from mqcluster.client.consumer.message_batch import MessageBatch
from mqcluster.client.consumer.subscription import read_wait
from mqcluster.client.message import Message
from mqcluster.client.producer.transactions import Transaction
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import Duration


class SubscriptionBase:
    """A subscription on trio's thread, and the hand-off through which its messages reach the program."""

    def __init__(self, block: RemoteBlock[HandOff]) -> None:
        self._remote_block = block
        self._hand_off = block.opened.result()

    @property
    def topic_exists(self) -> bool:
        """False while it waits for the topic to be created."""
        return self._hand_off.subscription.topic_exists

    @property
    def member_id(self) -> str | None:
        """The name under which its group lists it."""
        return self._hand_off.subscription.member_id

    def _take(self, limit: int) -> list[Message]:
        if self._remote_block.bridge.forked:  # what was handed off belongs to the parent
            return []
        return list(islice(available(self._hand_off), max(limit, 1)))

    def _take_batch(self, limit: int) -> MessageBatch:
        return MessageBatch(() if self._remote_block.bridge.forked else available(self._hand_off), limit)

    def _refill(self, wanted: int = 1, wait: Duration | None = None) -> Job[bool]:
        wait_s = math.inf if wait is None else read_wait(wait)
        return self._remote_block.bridge.call(partial(refill_within, self._hand_off, wanted, wait_s))

    def _commit(self) -> Job[None]:
        return self._remote_block.bridge.call(self._hand_off.subscription.commit)


class TransactionBase:
    """A half message, and the decision on it. Leaving its block cleanly commits it."""

    def __init__(self, begin: Callable[[], RemoteBlock[Transaction]]) -> None:
        self.id = ""  # which is also the message's
        self._begin = begin
        self._deferred = False  # leaving the block is not to commit it
        self._remote_block: RemoteBlock[Transaction] | None = None

    def _begun(self) -> RemoteBlock[Transaction]:
        if self._remote_block is None:
            raise InvalidRequest("this transaction has not begun. Enter its `with` block first.")
        return self._remote_block

    def _decide(self, *, commit: bool) -> Job[None]:
        self.defer()  # so that leaving the block cannot commit it, even if this call is interrupted
        transaction = self._begun().opened.value
        return self._begun().bridge.call(transaction.commit if commit else transaction.rollback)

    def defer(self) -> None:
        """Leave the decision to the back-check, or to a later `commit` or `rollback`."""
        self._begun().opened.value.defer()
        self._deferred = True

    def _check_committed(self, error: object) -> None:
        if error is None and not self._deferred:
            self._begun().check_not_cut_short("the transaction is left to the back-check")
