"""Going through a consumer group's subscriptions, of which it may have tens of thousands."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.subscriptions import Subscription, Subscriptions
from mqcluster.protocol.requests.groups import SubscriptionName

FIRST = SubscriptionName()


async def subscriptions_in_slices(
    subscriptions: Subscriptions, group: str, slices: TimeSlices, after: SubscriptionName = FIRST
) -> AsyncGenerator[Subscription, None]:
    """Yield a group's subscriptions as they are at that moment, and let other work go on between them."""
    listing = slices.paged(lambda name: subscriptions.of_group_after(group, *name), after, name_of)
    async with aclosing(listing):
        async for listed in listing:
            if (subscription := subscriptions.get(listed.id)) is not None:
                yield subscription


def name_of(subscription: Subscription) -> SubscriptionName:
    return SubscriptionName(subscription.topic, subscription.broadcast)
