"""Finding a topic's layout, and creating a topic that is new."""

from typing import NamedTuple, Protocol
from weakref import WeakSet

import trio

from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.client.routing.queue_choice import Route
from mqcluster.protocol.errors import Error
from mqcluster.protocol.layouts import PROVISIONAL, Layout, Whereabouts, no_such_topic
from mqcluster.protocol.limits import DEFAULT_QUEUES, check_name
from mqcluster.protocol.requests.topics import EnsureTopic, LocateTopic
from mqcluster.protocol.util.tasks import Signal, background

# Once one group has given a topic's layout, the others have this long to give a later one.
_SECOND_OPINION_S = 0.5
# Before a topic is taken to be new, a group whose brokers are up has this long to elect a leader and answer.
_ELECTION_S = 5.0


class Survey(NamedTuple):
    """What the groups have said of a topic."""

    groups: list[BrokerGroup]
    answers: dict[str, Whereabouts]

    @property
    def latest(self) -> Layout | None:
        return max((answer.layout for answer in self.answers.values() if answer.layout), default=None)

    @property
    def layout(self) -> Layout | None:
        """The layout in force. One whose groups all say that they have no queues is left from a deleted topic."""
        latest = self.latest
        answers = self.answers
        gone = latest is None or all(name in answers and not answers[name].topic_id for name, _ in latest.shares)
        return None if gone else latest

    @property
    def silent(self) -> list[BrokerGroup]:
        return [group for group in self.groups if group.name not in self.answers]

    def holders(self, layout: Layout) -> set[str]:
        """Name the broker groups in which the topic is written or read."""
        return {*layout.written_groups(), *(name for name, answer in self.answers.items() if answer.queues)}

    def new_layout(self, shares: dict[str, int]) -> Layout:
        if self.latest is not None:
            version = self.latest.version + 1
        elif self.silent:
            version = PROVISIONAL
        else:
            version = 1
        layout = Layout(version, tuple(sorted(shares.items())))
        return layout if self.layout is None else layout.with_retention_of(self.layout)


async def survey(cluster: Cluster, topic: str, deadline: float, *, certain: bool) -> Survey:
    """Ask every group. It waits for those that are down only to be `certain` that there is no such topic."""
    check_name("topic", topic)
    result = Survey(await cluster.find_groups(deadline), {})
    changed = Signal()

    async def ask(group: BrokerGroup) -> None:
        result.answers[group.name] = await group.call(LocateTopic(topic), deadline=deadline)
        changed.fire()

    if len(result.groups) == 1:
        await ask(result.groups[0])
        return result
    errors: list[Error] = []

    async def try_asking(group: BrokerGroup) -> None:
        try:
            await ask(group)
        except Error as error:
            errors.append(error)
            changed.fire()

    async with background() as nursery:
        for group in result.groups:
            nursery.start_soon(try_asking, group)
        while result.silent and not (result.layout if certain else result.answers):
            if errors:
                raise errors[0]
            await changed.wait()
        with trio.move_on_at(min(trio.current_time() + _ELECTION_S, (trio.current_time() + deadline) / 2)):
            while result.layout is None and any(group.reachable for group in result.silent):
                await changed.wait()
        with trio.move_on_after(_SECOND_OPINION_S):
            while any(group.leader or not all(link.tried for link in group.links.values()) for group in result.silent):
                await changed.wait()
    return result


class RouteWatcher(Protocol):
    """What is told before a topic's messages take a new route."""

    def rerouting(self, topic: str) -> None: ...


class Routes:
    """The routes that a client has used. Brokers say when they go stale."""

    def __init__(self, cluster: Cluster) -> None:
        self.known: dict[str, Route] = {}
        self.watchers: WeakSet[RouteWatcher] = WeakSet()
        self._cluster = cluster
        self._looking_up: dict[str, trio.Event] = {}
        self._generation = 0
        cluster.on_layouts_changed = self._forget_all

    def _forget_all(self) -> None:
        self.known.clear()
        self._generation += 1

    def _adopt(self, route: Route) -> None:
        for watcher in self.watchers:
            watcher.rerouting(route.topic)
        self.known[route.topic] = route

    async def find(self, topic: str, deadline: float) -> Route:
        """Return a topic's route, creating the topic if no group has it. Tasks that start together ask once."""
        check_name("topic", topic)
        while (route := self.known.get(topic)) is None:
            if topic in self._looking_up:
                with trio.move_on_at(deadline) as waiting:
                    await self._looking_up[topic].wait()
                if waiting.cancelled_caught:
                    raise self._cluster.unavailable()
                continue
            generation = self._generation
            self._looking_up[topic] = trio.Event()
            try:
                route = await self._look_up(topic, deadline)
            finally:
                self._looking_up.pop(topic).set()
            if generation == self._generation:
                self._adopt(route)
        return route

    async def confirm(self, route: Route, name: str, deadline: float) -> None:
        """Make sure that a group has its queues, as it may not after a creation that was cut short."""
        answer = await self._offer(self._cluster.group(name), route.topic, route.layout, deadline)
        if answer.layout is not None and answer.layout > route.layout:
            self._adopt(Route(route.topic, answer.layout, set()))
        elif not answer.topic_id:
            raise no_such_topic(route.topic)
        else:
            route.confirmed.add(name)

    async def _look_up(self, topic: str, deadline: float) -> Route:
        result = await survey(self._cluster, topic, deadline, certain=True)
        answers = result.answers
        layout = result.layout
        if layout is None:
            # Of producers that race to create it, the first to reach the first group decides its layout.
            first = result.groups[0]
            offered = result.new_layout({group.name: DEFAULT_QUEUES for group in result.groups})
            answers[first.name] = await self._offer(first, topic, offered, deadline)
            layout = answers[first.name].layout or offered
        behind = [
            self._cluster.group(name)
            for name, answer in answers.items()
            if not answer.topic_id and answer.layout != layout
        ]
        soon = min(deadline, trio.current_time() + _SECOND_OPINION_S)
        offers = await on_each(behind, lambda group: self._offer(group, topic, layout, soon))
        answers |= {name: answer for name, answer in offers.items() if not isinstance(answer, Error)}
        confirmed = {name for name, answer in answers.items() if answer.topic_id and answer.layout == layout}
        return Route(topic, layout, confirmed)

    async def _offer(self, group: BrokerGroup, topic: str, layout: Layout, deadline: float) -> Whereabouts:
        return await group.call(EnsureTopic(topic, layout), deadline=deadline)
