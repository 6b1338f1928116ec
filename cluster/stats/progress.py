"""How far a consumer group has got with a topic."""

from collections.abc import Callable

from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.reports import FeedInfo, QueueProgress
from mqcluster.replication.group_time import GroupTime
from mqcluster.storage.queues import Queues


class SubscriptionProgress:
    """Describes subscriptions. Any broker can, but only the leader knows their members."""

    def __init__(
        self,
        consumer_groups: ConsumerGroups,
        queues: Queues,
        time: GroupTime,
        broker_group: str,
        members_of: Callable[[Subscription], dict[str, int]],  # and how many messages each holds
    ) -> None:
        self._consumer_groups = consumer_groups
        self._queues = queues
        self._time = time
        self._broker_group = broker_group
        self._members_of = members_of

    def describe(self, subscription: Subscription, now_ms: int | None = None) -> FeedInfo:
        offsets = self._consumer_groups.offsets
        members = self._members_of(subscription)
        retrying = self._consumer_groups.retries_ever(subscription)
        queues = []
        unread_since_ms = []
        for queue in range(subscription.queues):
            ownership = offsets.ownership(subscription, queue)
            owner = ownership.owner if ownership.held and ownership.owner in members else None
            stream = stream_of(queue, retries=False)
            offset = offsets.first_unacked(subscription, stream)
            end = self._queues.end(subscription.topic_id, queue)
            lag = end - offsets.acked_count(subscription, stream)
            queues.append(QueueProgress(queue, owner, offset, lag, self._broker_group))
            retrying -= offsets.acked_count(subscription, stream_of(queue, retries=True))
            if offset < end:
                unread_since_ms.append(next(self._queues.batches(subscription.topic_id, queue, offset)).stored_ms)
        age_ms = max(0, (now_ms or self._time.latest_ms()) - min(unread_since_ms)) if unread_since_ms else None
        filter_kind, filter_text = subscription.filter or (None, None)
        return FeedInfo(
            subscription.topic,
            subscription.broadcast or None,
            filter_kind,
            filter_text,
            tuple(members),
            tuple(queues),
            retrying,
            self._consumer_groups.dead_letters.count(subscription.id),
            age_ms,
            tuple(members.values()),
        )
