"""Telling a delivery which messages of its batches a subscription has already acknowledged."""

from collections.abc import Iterable, Iterator

from mqcluster.cluster.leader.delivery import Source
from mqcluster.cluster.state.offsets import Offsets
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.requests.members import InPlaceRetry

# One reply looks at about this many bounds of acknowledged ranges and retries in place. The next goes on from there.
_ENTRIES_PER_REPLY = 4096


class OwedMessages:
    """Reads a subscription's acknowledgements for one reply, and only for the batches that the reply gets to."""

    def __init__(self, offsets: Offsets, subscription: Subscription) -> None:
        self.in_place: list[InPlaceRetry] = []  # the retries in those batches
        self._offsets = offsets
        self._subscription = subscription

    def among(self, sources: Iterable[Source]) -> Iterator[Source]:
        """Yield the sources with their acknowledgements. If there are too many, the last is cut short."""
        is_untouched: dict[int, bool] = {}  # by stream
        entries_left = _ENTRIES_PER_REPLY
        for source in sources:
            stream = source.stream
            if stream not in is_untouched:
                is_untouched[stream] = self._offsets.is_untouched_from(self._subscription, stream, source.cursor)
            if is_untouched[stream]:
                yield source
                continue
            start = max(source.cursor, source.batch.offset)
            end = source.batch.offset + source.batch.messages
            window = self._offsets.window(self._subscription, stream, start, end, max(entries_left, 1))
            entries_left -= len(window.acked) + len(window.in_place)
            self.in_place += [InPlaceRetry(stream, *retry) for retry in window.in_place]
            yield source._replace(acked=window.acked, cut_at=window.end if window.end < end else None)
            if window.end < end:
                return
