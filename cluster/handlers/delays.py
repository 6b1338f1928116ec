"""The requests about delayed messages and delay levels."""

from functools import cache

from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands import once
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.reports import LaneStatus
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.brokers import SetDelayLevels, ShowSchedule
from mqcluster.protocol.requests.produce import CancelMessage
from mqcluster.protocol.requests.schedules import DelayedMessage, ListDelayed
from mqcluster.protocol.requests.shared_settings import CurrentLevels, ReportDelayLevels
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.replication.raft.membership import Membership
from mqcluster.scheduler.leader.level_sync import take_report
from mqcluster.scheduler.leader.listing import DelayedListing, Timer
from mqcluster.scheduler.leader.timers import Timers
from mqcluster.scheduler.leader.upcoming import describe_lanes
from mqcluster.scheduler.state.commands import SetLevels
from mqcluster.scheduler.state.delays import Schedule


class DelayHandlers:
    """Passes these requests on to the scheduler."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        time: GroupTime,
        membership: Membership,
        topics: Topics,
        schedule: Schedule,
        timers: Timers,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._time = time
        self._membership = membership
        self._topics = topics
        self._schedule = schedule
        self._timers = timers

    @handles(CancelMessage)
    async def cancel(self, request: CancelMessage, exchange: Exchange) -> Done:
        await self._timers.cancel(parse_id(self._membership.current.group_id, request.message_id))
        return Done()

    @handles(ShowSchedule)
    async def show_schedule(self, request: ShowSchedule, exchange: Exchange) -> Rows[LaneStatus]:
        return Rows(tuple(await describe_lanes(self._reader, self._schedule)))

    @handles(ListDelayed)
    async def list_delayed(self, request: ListDelayed, exchange: Exchange) -> Rows[DelayedMessage]:
        if request.topic is not None:
            check_name("topic", request.topic)

        @cache
        def wanted_topic(topic_id: int) -> str | None:
            name = self._topics.name_of(topic_id)  # a group's retries have none
            is_wanted = name is not None and request.topic in (None, name) and exchange.user.may(Right.CONSUME, name)
            return name if is_wanted else None

        after = Timer(request.after_due_ms, self._schedule.resolve(request.after_id))
        listing = DelayedListing(self._reader, self._schedule, wanted_topic, after, request.limit)
        async with exchange.connection.reading:
            rows, exchange.reply_blob = await listing.page()
        return Rows(tuple(rows))

    @handles(SetDelayLevels)
    async def set_levels(self, request: SetDelayLevels, exchange: Exchange) -> Done:
        check_delay_list("levels", request.levels_ms, shortest_ms=1)
        await self._proposals.execute(once(request.token, SetLevels(request.levels_ms, self._time.latest_ms())))
        return Done()

    @handles(ReportDelayLevels)
    async def report_levels(self, request: ReportDelayLevels, exchange: Exchange) -> CurrentLevels:
        return await take_report(self._proposals, self._time, self._membership.current, request)
