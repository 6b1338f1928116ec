"""The state machine of redriving, which puts a group's dead letters back in its queues.

A redrive takes many entries, and its request is repeated after a failover. Meanwhile letters die, some of them for the
second time. So each redrive begins a numbered round, each letter notes the round in which it died, and a redrive takes
only the letters of earlier rounds.
"""

from mqcluster.cluster.state.commands_groups import BeginRedrive, Redrive, RedriveProgress, RedriveToTopic
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.rocketmq_groups import RocketMQGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.tokens import Tokens
from mqcluster.scheduler.state.applying import applies
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues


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
        if self._tokens.is_used(BeginRedrive, token):
            return self._tokens.result(BeginRedrive, token)
        return RedriveProgress(round=0)

    @applies
    def begin(self, context: Context, command: BeginRedrive) -> RedriveProgress:
        self._consumer_groups.subscriptions.settings(command.group)  # refuses a group that does not exist
        return RedriveProgress(self._letters.begin_round())

    @applies
    def to_subscription(self, context: Context, command: Redrive) -> None:
        if (subscription := self._consumer_groups.subscriptions.get(command.subscription_id)) is not None:
            self._redrive(context, subscription, command, retry_topic_id=None)

    @applies
    def to_retry_topic(self, context: Context, command: RedriveToTopic) -> None:
        if (subscription := self._consumer_groups.subscriptions.get(command.subscription_id)) is not None:
            self._redrive(
                context,
                subscription,
                command,
                self._rocketmq_groups.retry_topic_for(subscription.group, subscription.topic_id),
            )

    def _redrive(
        self,
        context: Context,
        subscription: Subscription,
        command: Redrive | RedriveToTopic,
        retry_topic_id: int | None,
    ) -> None:
        progress = None if command.token is None else self.progress(command.token)
        start = count = 0
        for redriven in command.letters:
            copy = redriven.copy
            letter = self._letters.find(subscription.id, copy.message_id)
            if subscription.queues and letter is not None and (progress is None or progress.covers(letter)):
                self._letters.remove(subscription.id, copy.message_id)
                own_queue = redriven.queue % subscription.queues  # the one that it came from may have gone since
                target = (subscription.id, own_queue) if retry_topic_id is None else (retry_topic_id, 0)
                extent = context.extent(start, copy.size_bytes, copy.crc)
                self._consumer_groups.count_retries(subscription, 1 if retry_topic_id is None else 0)
                self._queues.append(*target, extent, 1, copy.columns_bytes, copy.message_id, context.latest_ms)
                self._consumer_groups.subscriptions.shrink_marks.remove(subscription.topic_id)
                count += 1
            start += copy.size_bytes
        if command.token is not None and progress is not None and count:
            advanced = progress._replace(redriven=progress.redriven + count)
            self._tokens.remember(BeginRedrive, command.token, advanced, context.latest_ms)
