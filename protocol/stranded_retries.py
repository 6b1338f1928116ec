"""Finding the retries that a group has left behind by changing between RocketMQ's consumers and mqcluster's own.

RocketMQ's consumers read their retries from a topic of the group's. mqcluster's own get them with each subscription.
"""

from mqcluster.protocol.reports import ConsumerGroupInfo
from mqcluster.protocol.rocketmq_groups import retry_topic


def stranded_retries(group: ConsumerGroupInfo) -> list[str]:
    """Return a warning for each topic with retries that the group's live members will not get."""
    topic = retry_topic(group.name)
    shared = {subscription.topic: subscription for subscription in group.feeds if not subscription.broadcast}
    retries = shared.pop(topic, None)
    if retries is None:
        return []
    if retries.lag and not retries.members and any(subscription.members for subscription in shared.values()):
        return [
            f"no member reads the retries in {topic!r} ({retries.lag:,}), which RocketMQ's consumers left. "
            f"Have group {group.name!r} subscribe to that topic too."
        ]
    # Only one of RocketMQ's consumers is a member of both a topic's subscription and the retry topic's.
    return [
        f"only mqcluster's own consumers can get the retries of {subscription.topic!r} ({subscription.retrying:,}). "
        f"Run those in group {group.name!r}, in place of RocketMQ's, until none is left."
        for subscription in shared.values()
        if subscription.retrying and set(subscription.members) & set(retries.members)
    ]
