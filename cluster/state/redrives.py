"""The state machine of redriving, which puts a group's dead letters back in its queues.

A redrive takes many entries, and its request is repeated after a failover. Meanwhile letters die, some of them for the
second time. So each redrive begins a numbered round, each letter notes the round in which it died, and a redrive takes
only the letters of earlier rounds.
"""

from typing import Any, NamedTuple

from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.rocketmq_groups import RocketMQGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.tokens import Tokens
from mqcluster.replication.commands import Command, Context
from mqcluster.storage.queues import Queues


class RedriveProgress(NamedTuple):
    """How far one request has come. It is stored under the request's token."""

    round: int
    redriven: int = 0

    def covers(self, letter: DeadLetter) -> bool:
        """Tell whether a letter was there when the request began."""
        return letter.round < self.round


class Redrives:
    """Begins redrives, and applies their steps."""

    def __init__(
        self, queues: Queues, consumer_groups: ConsumerGroups, rocketmq_groups: RocketMQGroups, tokens: Tokens
    ) -> None:
        self._queues = queues
        self._consumer_groups = consumer_groups
        self._letters = consumer_groups.dead_letters
        self._rocketmq_groups = rocketmq_groups
        self._tokens = tokens

    def progress(self, token: str) -> RedriveProgress:
        """A token that is not known covers no letter."""
        remembered = self._tokens.find(Command.BEGIN_REDRIVE, token)
        return RedriveProgress(round=0) if remembered is None else RedriveProgress(*remembered.result)

    def begin(self, context: Context, group: str) -> tuple[int, ...]:
        self._consumer_groups.feeds.settings(group)
        return tuple(RedriveProgress(self._letters.begin_round()))

    def to_feed(self, context: Context, feed_id: int, letters: Any, token: str | None = None) -> None:
        """Put letters among the feed's retries."""
        if (feed := self._consumer_groups.feeds.get(feed_id)) is not None:
            self._redrive(context, feed, letters, token, retry_topic_id=None)

    def to_retry_topic(self, context: Context, feed_id: int, letters: Any, token: str | None = None) -> None:
        """Put letters in the group's retry topic, which is where RocketMQ's consumers look."""
        if (feed := self._consumer_groups.feeds.get(feed_id)) is not None:
            retry_topic_id = self._rocketmq_groups.retry_topic_for(context, feed.group, feed.topic_id)
            self._redrive(context, feed, letters, token, retry_topic_id)

    def _redrive(
        self, context: Context, feed: Subscription, letters: Any, token: str | None, retry_topic_id: int | None
    ) -> None:
        """An entry that 0.1.0 wrote has no token, and takes every letter that it names."""
        progress = None if token is None else self.progress(token)
        start = count = 0
        for queue, (message_id, columns_bytes, size_bytes, crc) in letters:
            letter = self._letters.find(feed.id, message_id)
            if feed.queues and letter is not None and (progress is None or progress.covers(letter)):
                self._letters.remove(feed.id, message_id)
                # Its own queue may have gone since.
                target, queue = (feed.id, queue % feed.queues) if retry_topic_id is None else (retry_topic_id, 0)
                extent = context.extent(start, size_bytes, crc)
                self._queues.append(target, queue, extent, 1, columns_bytes, message_id, context.latest_ms)
                self._consumer_groups.count_retries(feed, 1 if retry_topic_id is None else 0)
                count += 1
            start += size_bytes
        if token is not None and progress is not None and count:
            advanced = progress._replace(redriven=progress.redriven + count)
            self._tokens.remember(Command.BEGIN_REDRIVE, token, tuple(advanced), context.latest_ms)
