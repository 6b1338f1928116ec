"""Finding a topic's layout, and choosing among its queues."""

import random
from collections.abc import Callable
from typing import NamedTuple

import trio

from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.protocol.batch import queue_for_key
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.layouts import PROVISIONAL, Layout, Whereabouts, no_such_topic, read_whereabouts
from mqcluster.protocol.limits import DEFAULT_QUEUES, check_name, check_queue
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import Signal, background

_LONGEST_TURN = 1024
# Once one group has given a topic's layout, the others have this long to give a later one.
_SECOND_OPINION_S = 0.5

Slot = tuple[str, int]  # (broker group, queue)
Place = tuple[str | None, int | None] | None  # what the caller has chosen of those


class Route:
    """A topic's written queues, and whose turn it is to take messages that have no key."""

    def __init__(self, topic: str, layout: Layout, confirmed: set[str]) -> None:
        self.topic, self.layout, self.slots = topic, layout, layout.slots()
        self.confirmed = confirmed  # the groups that are known to have their queues
        self.spread = 0  # messages sent so far
        self._turn = random.randrange(len(self.slots))

    def next_slot(self, is_up: Callable[[str], bool]) -> Slot:
        """Return the slot whose turn is next, passing over groups that are down unless all are."""
        if len(self.layout.shares) > 1:
            for _ in self.slots:
                if is_up(self.slots[self._turn][0]):
                    break
                self._turn = (self._turn + 1) % len(self.slots)
        return self.slots[self._turn]

    def take_turn(self) -> int:
        """Return how many messages that slot takes. Turns start short, so that even a few messages spread."""
        if len(self.slots) == 1:
            return _LONGEST_TURN
        self._turn = (self._turn + 1) % len(self.slots)
        return min(self.spread // (2 * len(self.slots)) + 1, _LONGEST_TURN)

    def pinned(self, place: Place, shard_key: str | None, dedup_key: str | None) -> Slot | None:
        slots, key = self.slots, dedup_key if shard_key is None else shard_key
        if place is not None:
            name, queue = place
            if name is not None and not (slots := [slot for slot in slots if slot[0] == name]):
                raise InvalidRequest(
                    f"topic {self.topic!r} is not written in broker group {name!r:.140}. "
                    f"To see where it is, run: mqcluster topic show '{self.topic}'"
                )
            if queue is not None:
                check_queue(self.topic, queue, len(slots))
                return slots[queue]
            if key is None:
                return random.choice(slots)
        return None if key is None else slots[queue_for_key(key, len(slots))]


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
        latest, answers = self.latest, self.answers
        gone = latest is None or all(name in answers and not answers[name].topic_id for name, _ in latest.shares)
        return None if gone else latest

    @property
    def silent(self) -> list[BrokerGroup]:
        return [group for group in self.groups if group.name not in self.answers]

    def new_layout(self, shares: dict[str, int]) -> Layout:
        first = PROVISIONAL if self.silent else 1
        return Layout(first if self.latest is None else self.latest.version + 1, tuple(sorted(shares.items())))


async def survey(cluster: Cluster, topic: str, deadline: float, *, certain: bool) -> Survey:
    """Ask every group. It waits for those that are down only to be `certain` that there is no such topic."""
    check_name("topic", topic)
    found, changed = Survey(await cluster.find_groups(deadline), {}), Signal()

    async def ask(group: BrokerGroup) -> None:
        found.answers[group.name] = read_whereabouts(await group.call(Op.LOCATE, topic, deadline=deadline))
        changed.fire()

    if len(found.groups) == 1:
        await ask(found.groups[0])
        return found
    errors: list[Error] = []

    async def try_asking(group: BrokerGroup) -> None:
        try:
            await ask(group)
        except Error as error:
            errors.append(error)
            changed.fire()

    async with background() as nursery:
        for group in found.groups:
            nursery.start_soon(try_asking, group)
        while found.silent and not (found.layout if certain else found.answers):
            if errors:
                raise errors[0]
            await changed.wait()
        with trio.move_on_after(_SECOND_OPINION_S):
            while any(group.leader or not all(link.tried for link in group.links.values()) for group in found.silent):
                await changed.wait()
    return found


class Routes:
    """The routes that a client has used. Brokers say when they go stale."""

    def __init__(self, cluster: Cluster) -> None:
        self.known: dict[str, Route] = {}
        self._cluster = cluster
        self._looking_up: dict[str, trio.Event] = {}
        self._generation = 0
        cluster.on_layouts_changed = self._forget_all

    def _forget_all(self) -> None:
        self.known.clear()
        self._generation += 1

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
            generation, self._looking_up[topic] = self._generation, trio.Event()
            try:
                route = await self._look_up(topic, deadline)
            finally:
                self._looking_up.pop(topic).set()
            if generation == self._generation:
                self.known[topic] = route
        return route

    async def confirm(self, route: Route, name: str, deadline: float) -> None:
        """Make sure that a group has its queues, as it may not after a creation that was cut short."""
        answer = await self._offer(self._cluster.group(name), route.topic, route.layout, deadline)
        if answer.layout is not None and answer.layout > route.layout:
            self.known[route.topic] = Route(route.topic, answer.layout, set())
        elif not answer.topic_id:
            raise no_such_topic(route.topic)
        else:
            route.confirmed.add(name)

    async def _look_up(self, topic: str, deadline: float) -> Route:
        found = await survey(self._cluster, topic, deadline, certain=True)
        answers, layout = found.answers, found.layout
        if layout is None:
            # Of producers that race to create it, the first to reach the first group decides its layout.
            first, offered = found.groups[0], found.new_layout({group.name: DEFAULT_QUEUES for group in found.groups})
            answers[first.name] = await self._offer(first, topic, offered, deadline)
            layout = answers[first.name].layout or offered
        behind = [self._cluster.group(name) for name, a in answers.items() if not a.topic_id and a.layout != layout]
        soon = min(deadline, trio.current_time() + _SECOND_OPINION_S)
        offers = await on_each(behind, lambda group: self._offer(group, topic, layout, soon))
        answers |= {name: answer for name, answer in offers.items() if not isinstance(answer, Error)}
        return Route(topic, layout, {name for name, a in answers.items() if a.topic_id and a.layout == layout})

    async def _offer(self, group: BrokerGroup, topic: str, layout: Layout, deadline: float) -> Whereabouts:
        return read_whereabouts(await group.call(Op.ROUTE, topic, layout, deadline=deadline))
