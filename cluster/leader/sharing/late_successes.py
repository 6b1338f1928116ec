"""Deleting the dead letter of a message that turns out to have succeeded.

A member that is cut off goes on with its job. Before its acknowledgement arrives, the message may have been blamed for
the member's end, or have failed elsewhere.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import trio

from mqcluster.cluster.state.commands_groups import PurgeDeadLetters
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.groups import StreamRanges
from mqcluster.protocol.util import ranges
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader

# For one request. Only a job that outlasts its message's retries is at risk, and a member has few of those at once.
_MOST_MESSAGES = 4096
_MOST_BATCHES = 256


class LateSuccesses:
    """Looks for dead letters among the messages that were acknowledged after their leases had ended."""

    def __init__(self, proposals: Proposals, reader: LogReader, machine: Machine) -> None:
        self._proposals = proposals
        self._reader = reader
        self._queues = machine.queues
        self._groups = machine.consumer_groups

    async def delete_dead_letters(self, subscription_id: int, late: Iterable[StreamRanges]) -> None:
        """Call it once the acknowledgements have committed, after which these messages cannot die."""
        subscription = self._groups.subscriptions.get(subscription_id)
        if subscription is None or not self._groups.dead_letters.count(subscription_id):
            return
        loaded_batch = None
        batches_left = _MOST_BATCHES
        for stream, offset in list(islice(self._each_current(subscription, late), _MOST_MESSAGES)):
            batch = next(self._queues.batches(*subscription.place(stream), offset), None)
            if batch is None or batch.offset > offset:  # retention has dropped it, and its id with it
                continue
            if batch != loaded_batch:
                if (batches_left := batches_left - 1) < 0:
                    return
                messages = await self._reader.unpack(batch.extent, batch.columns_bytes, batch.first_id)
                loaded_batch = batch
            message_id = messages.id_of(offset - batch.offset)
            if self._groups.dead_letters.find(subscription_id, message_id) is not None:
                with suppress(NotFound):  # the group has been deleted
                    await self._proposals.execute(PurgeDeadLetters(subscription.group, message_id, [subscription_id]))
            await trio.lowlevel.checkpoint()

    def _each_current(self, subscription: Subscription, named: Iterable[StreamRanges]) -> Iterator[tuple[int, int]]:
        """Yield the stream and offset of each message that exists, and was not leased before a reset."""
        for stream, epoch, bounds in named:
            if self._groups.offsets.is_in_epoch(subscription, stream, epoch):
                for start, end in ranges.pairs(ranges.clip(bounds, 0, self._queues.end(*subscription.place(stream)))):
                    yield from ((stream, offset) for offset in range(start, end))
