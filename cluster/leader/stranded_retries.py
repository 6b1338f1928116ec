"""The leader's duty of warning about retries that a consumer group's live members will never get."""

import logging
from collections.abc import Iterator
from itertools import takewhile

import trio

from mqcluster.cluster.server.group_listing import subscriptions_in_slices
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.protocol.reports import ConsumerGroupInfo
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX
from mqcluster.protocol.stranded_retries import stranded_retries
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 60.0


class StrandedRetriesWatch:
    """Looks at each group that has a retry topic, and logs what `group show` would warn of. It warns once a group."""

    def __init__(self, heartbeats: HeartbeatPriority, machine: Machine, progress: SubscriptionProgress) -> None:
        self._heartbeats = heartbeats
        self._topics = machine.topics
        self._subscriptions = machine.consumer_groups.subscriptions
        self._progress = progress

    async def warn_now_and_then(self) -> None:
        warned: set[str] = set()
        while True:
            await trio.sleep(_PERIOD_S)
            slices = TimeSlices(self._heartbeats)
            stranded = set()
            async for topic in slices.paged(self._retry_topics_after, RETRY_PREFIX, str):
                group = topic.removeprefix(RETRY_PREFIX)
                for warning in await self._warnings_for(group, slices):
                    stranded.add(group)
                    if group not in warned:
                        logger.warning("%s", warning)
            warned = stranded

    def _retry_topics_after(self, after: str) -> Iterator[str]:
        return takewhile(lambda name: name.startswith(RETRY_PREFIX), (name for name, _ in self._topics.after(after)))

    async def _warnings_for(self, group: str, slices: TimeSlices) -> list[str]:
        listing = subscriptions_in_slices(self._subscriptions, group, slices)
        described = [self._progress.describe(each) async for each in listing if not each.broadcast]
        if (settings := self._subscriptions.find_settings(group)) is None:  # it may have gone meanwhile
            return []
        return stranded_retries(ConsumerGroupInfo(group, *settings, tuple(described)))
