"""Which broker groups a reader depends on. It reads from all, but waits and fails only for those with its topic."""

import logging

from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.routes import survey

logger = logging.getLogger("mqcluster.client")


class ReadScope:
    """The broker groups that had queues of a topic when a reader started."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._holders: set[str] = set()

    def holds(self, group: BrokerGroup) -> bool:
        """Whether it had queues of the topic at the survey."""
        return group.name in self._holders

    async def survey(self, deadline: float) -> None:
        result = await survey(self._cluster, self._topic, deadline, certain=False)
        if result.layout is not None:
            self._holders = result.holders(result.layout)
        for group in map(self._cluster.group, sorted(self._holders)):
            if group.name not in result.answers:
                logger.warning("part of topic %r cannot be read yet: %s", self._topic, group.diagnosis())

    def expects(self, group: BrokerGroup) -> bool:
        return self.holds(group) if self._holders else self._cluster.is_current(group)

    def awaited(self, answered: list[BrokerGroup]) -> list[BrokerGroup]:
        """Return the groups that a new reader waits for: those with a leader, or any until one has answered."""
        groups = [group for group in self._cluster.groups.values() if group not in answered]
        return [group for group in groups if self.expects(group) and (group.leader or not answered)]
