"""The leader's duty of keeping topics and the log within their sizes, at the cost of the topics that are too large."""

import logging
import math
from typing import NamedTuple

import trio

from mqcluster.cluster.leader.retention.fair_share import over_fair_share
from mqcluster.cluster.leader.retention.thinning import ROUTINE, Effort, Thinning
from mqcluster.cluster.leader.retention.trimming import Trimmer
from mqcluster.cluster.leader.retention.usage import Usage
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.reports import Hold
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.node import Node

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 1.0
_SHORTEST_REST_S = 0.05
_TOPICS_PER_PERIOD = 1000
# While sends are refused, looking whether they still must be takes at most one part in this many of the time.
_FUTILE_REST = 20
# A topic that has passed its own limit is cut to this share of it.
_TOPIC_CUT_TO = 7 / 8
# A log that has grown past the first share of its limit is cut to the second. The rest is for the small topics.
_LOG_CUT_ABOVE = 7 / 8
_LOG_CUT_TO = 3 / 4
_BEFORE_REFUSING = Effort(8 / 9)
_WAITING_MESSAGES = Hold(None, None, None)


class Refusal(NamedTuple):
    """Why a topic's sends are refused."""

    problem: str  # the start of a sentence
    hold: Hold


class SizeLimits:
    """Deletes the oldest messages of the topics that are too large, or else has their sends refused."""

    def __init__(
        self, node: Node, machine: Machine, usage: Usage, trimmer: Trimmer, thinning: Thinning, limit_bytes: int | None
    ) -> None:
        self.refusals: dict[str, Refusal] = {}  # by topic
        self._node = node
        self._log = node.log
        self._disks = node.disks
        self._store = node.store
        self._topics = machine.topics
        self._usage = usage
        self._trimmer = trimmer
        self._thinning = thinning
        self._limit_bytes = limit_bytes or math.inf
        self._alarm = Alarm()
        self._grown: set[str] = set()  # of the topics with a limit of their own
        self._over_own_limit: dict[str, Refusal] = {}
        self._over_log_limit: dict[str, Refusal] = {}
        self._log_checked_at_end = -1

    def is_pressed(self) -> bool:
        """Tell whether any topic may be short of room, and have the duty look if so. Every send asks."""
        log_bytes = self._log.last.end - self._store.gaps.size_bytes
        if log_bytes >= self._limit_bytes * _LOG_CUT_ABOVE or self._disks.is_crowded:
            self._alarm.ring_by(0)
            return True
        return bool(self.refusals)

    def note_queues_changed(self, topic_id: int) -> None:
        own_retention = self._usage.own_retention
        if own_retention and (name := self._topics.name_of(topic_id)) in own_retention:
            self.note_topic_changed(name)

    def note_topic_changed(self, name: str) -> None:
        if name not in self._grown and (self._usage.layout(name).retention_bytes or name in self.refusals):
            self._grown.add(name)
            self._alarm.ring_by(0)

    async def keep_within_limits(self) -> None:
        """The leader's duty."""
        check_all_at = -math.inf  # timers and dead letters grow a topic without changing its queues
        while True:
            slices = TimeSlices(self._node.heartbeat_priority)
            if trio.current_time() >= check_all_at:
                self._grown |= self._usage.own_retention
                check_all_at = trio.current_time() + _PERIOD_S * max(1, len(self._grown) / _TOPICS_PER_PERIOD)
            await self._keep_topics_within(slices)
            await self._keep_log_within(slices)
            self._refuse(await self._share_crowded_disks(slices) | self._over_log_limit | self._over_own_limit)
            futile_rest_s = min(_PERIOD_S, slices.worked_s * _FUTILE_REST) if self.refusals else 0
            await trio.sleep(max(_SHORTEST_REST_S, futile_rest_s))
            await self._alarm.sleep_until(trio.current_time() + _PERIOD_S)

    def _refuse(self, refusals: dict[str, Refusal]) -> None:
        for name in sorted(refusals.keys() - self.refusals.keys()):
            logger.warning("%s; its sends are refused. %s", refusals[name].problem, refusals[name].hold.explain())
        for name in sorted(self.refusals.keys() - refusals.keys()):
            logger.info("the sends of topic %r are no longer refused", name)
        self.refusals = refusals
        self._usage.refused = {name: refusal.hold for name, refusal in refusals.items()}

    async def _shed(self, name: str, size_bytes: int, slices: TimeSlices) -> Hold | None:
        """Delete this much of a topic before its time. Return what holds it, if that cannot be done."""
        version = self._usage.layout(name).version
        shedding = await self._trimmer.shed(self._usage.queues_of(name), size_bytes, version, slices)
        self._usage.note_deleted_early(name, shedding.messages)
        if shedding.is_enough:
            return None
        size = self._usage.sizes.get(name)
        return shedding.hold or (_WAITING_MESSAGES if size is not None and size.waiting_bytes else None)

    # A topic's own limit

    async def _keep_topics_within(self, slices: TimeSlices) -> None:
        names = sorted({*self._grown, *self._over_own_limit})
        self._grown = set()
        refusals = {}
        for name in names:
            limit_bytes = self._usage.layout(name).retention_bytes
            if limit_bytes and (size_bytes := self._usage.size_bytes(name)) > limit_bytes:
                hold = await self._shed(name, size_bytes - int(limit_bytes * _TOPIC_CUT_TO), slices)
                if hold is not None and self._usage.size_bytes(name) > limit_bytes:
                    problem = f"topic {name!r} has reached its size limit of {limit_bytes:,} bytes (--retention-size)"
                    refusals[name] = Refusal(problem, hold)
            await slices.yield_if_over()
        self._over_own_limit = refusals

    # The whole log's limit

    @property
    def _log_bytes(self) -> int:
        return self._log.applied.end - self._store.gaps.size_bytes

    @property
    def _log_is_too_large(self) -> bool:
        return self._log_bytes >= self._limit_bytes * _LOG_CUT_ABOVE

    async def _thin(self, effort: Effort, slices: TimeSlices) -> None:
        await self._thinning.thin_until(lambda: self._log_bytes <= self._limit_bytes * _LOG_CUT_TO, effort, slices)

    async def _keep_log_within(self, slices: TimeSlices) -> None:
        """What nobody needs goes first, and then the oldest messages of the largest topics."""
        if self._log_checked_at_end == self._log.applied.end:
            return
        self._log_checked_at_end = self._log.applied.end
        holds: dict[str, Hold] = {}
        if self._log_is_too_large:
            await self._thin(ROUTINE, slices)
        if self._log_is_too_large:
            holds = await self._shed_over_fair_share(slices)
            await self._thin(ROUTINE, slices)
        if holds and self._log_is_too_large:
            await self._thin(_BEFORE_REFUSING, slices)
        problem = f"the log is at its size limit of {self._limit_bytes:,} bytes (--retention-size), and topic "
        self._over_log_limit = {
            name: Refusal(f"{problem}{name!r} has more than its share", hold)
            for name, hold in holds.items()
            if self._log_is_too_large
        }

    async def _shed_over_fair_share(self, slices: TimeSlices) -> dict[str, Hold]:
        """Return the topics that are over their share and cannot shrink, with what holds each."""
        log_bytes = self._log_bytes
        sizes = await self._usage.count(slices)
        # The topics' sizes do not add up to the log's, and the difference is taken to shrink with them.
        messages_share = sum(sizes.values()) / log_bytes
        holds = await self._shed_to(sizes, messages_share * self._limit_bytes * _LOG_CUT_TO, slices)
        if holds:
            # The others share what those leave of the limit, but never less than the part that is kept for them.
            sizes = await self._usage.count(slices)
            held_bytes = sum(size_bytes for name, size_bytes in sizes.items() if name in holds)
            others = {name: size_bytes for name, size_bytes in sizes.items() if name not in holds}
            room_bytes = max(messages_share * self._limit_bytes - held_bytes, self._limit_bytes * (1 - _LOG_CUT_ABOVE))
            if sum(others.values()) > room_bytes:
                holds |= await self._shed_to(others, room_bytes * _LOG_CUT_ABOVE, slices)
        return holds

    async def _shed_to(self, sizes: dict[str, int], room_bytes: float, slices: TimeSlices) -> dict[str, Hold]:
        holds = {}
        for name, excess_bytes in over_fair_share(sizes, room_bytes).items():
            if (hold := await self._shed(name, excess_bytes, slices)) is not None:
                holds[name] = hold
        return holds

    # The disks

    async def _share_crowded_disks(self, slices: TimeSlices) -> dict[str, Refusal]:
        """Leave the last of the room to the small topics. Nothing is deleted early for a disk's sake."""
        if not self._disks.is_crowded:
            return {}
        sizes = await self._usage.count(slices)
        room_bytes = sum(sizes.values()) - self._disks.reserve_for_small_topics_bytes
        if room_bytes <= 0:  # no topic is to blame
            return {}
        problem = self._disks.describe()
        return {
            name: Refusal(f"{problem}, and topic {name!r} has more than its share", self._usage.cause_of_size(name))
            for name in over_fair_share(sizes, room_bytes)
        }
