"""The settings that all broker groups of a cluster must agree on: the delay levels and the consumer groups.

Each broker group stores its own copy. This is the state machine's half of keeping the copies alike: it lists what this
group has, and adopts what another has that is newer. `settings_sync` carries the lists between the leaders.
"""

from mqcluster.cluster.state.commands_groups import AdoptSettings, Starts
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.retry_policy import RetryPolicy
from mqcluster.cluster.state.stamps import GroupStamps, Stamps
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topic_tombstones import TopicTombstones
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.requests.shared_settings import SettingsPage, SharedGroup, SharedLevels, SharedSubscription
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.levels import Levels
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues

# In place of a stamp: the value was never set, so any other prevails.
_UNSET = -1


class SharedSettings:
    """Describes this broker group's shared settings, and adopts another's."""

    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        consumer_groups: ConsumerGroups,
        levels: Levels,
        tombstones: TopicTombstones,
        stamps: Stamps,
    ) -> None:
        self._topics = topics
        self._queues = queues
        self._consumer_groups = consumer_groups
        self._subscriptions = consumer_groups.subscriptions
        self._levels = levels
        self._tombstones = tombstones
        self._stamps = stamps

    # Describing

    def levels(self) -> SharedLevels:
        current = self._levels.current
        return SharedLevels(current.levels_ms, self._levels.stamp if current.changes else _UNSET)

    def groups_after(self, name: str, limit: int) -> list[str]:
        """Return a page of the names of consumer groups, with those that were deleted lately."""
        names = {*self._subscriptions.groups_after(name, limit), *self._stamps.groups_after(name, limit)}
        return sorted(names)[:limit]

    def group(self, name: str) -> SharedGroup:
        default = RetryPolicy()
        stamps = self._stamps.of_group(name)
        stored = self._subscriptions.find_settings(name)
        settings = stored or default
        return SharedGroup(
            name,
            settings.max_retries,
            stamps.max_retries or (_UNSET if settings.max_retries == default.max_retries else 0),
            settings.retry_delays_ms,
            stamps.retry_delays or (_UNSET if settings.retry_delays_ms == default.retry_delays_ms else 0),
            deleted_stamp=stamps.deleted if stored is None else 0,
        )

    def subscription(self, subscription: Subscription) -> SharedSubscription:
        stamps = self._stamps.of_subscription(subscription.id)
        # 0.1.0 did not note a start. Every message is then owed, unless RocketMQ's consumers may have chosen otherwise.
        is_unknown = not stamps.started and self._tombstones.is_marked(subscription.topic)
        start_ms = stamps.start_ms if subscription.started and not is_unknown else None
        filter_ = None if subscription.filter is None else FilterSpec(*subscription.filter)
        previous = None if subscription.previous_filter is None else FilterSpec(*subscription.previous_filter)
        name = (subscription.group, subscription.topic, subscription.broadcast)
        return SharedSubscription(
            *name,
            filter_,
            stamps.filter,
            stamps.started,
            start_ms,
            has_offsets=subscription.started,
            previous_filter=previous,
        )

    # Adopting

    def news_in(self, page: SettingsPage) -> SettingsPage:
        """Return the part of a page that adopting would change."""
        levels = page.levels if page.levels is not None and page.levels.stamp > self.levels().stamp else None
        groups = [group for group in page.groups if self._merged_group(group) != self.group(group.name)]
        return SettingsPage(levels, tuple(groups), tuple(filter(self._is_news, page.subscriptions)))

    @applies
    def adopt(self, context: Context, command: AdoptSettings) -> None:
        news = self.news_in(command.page)
        if news.levels is not None:
            self._levels.replace(news.levels.levels_ms, news.levels.stamp)
        for group in news.groups:
            self._adopt_group(self._merged_group(group))
        starts = dict(zip(command.page.subscriptions, command.starts, strict=False))
        for subscription in news.subscriptions:
            self._adopt_subscription(subscription, starts.get(subscription))

    def _merged_group(self, theirs: SharedGroup) -> SharedGroup:
        ours = self.group(theirs.name)
        merged = ours
        if theirs.max_retries_stamp > ours.max_retries_stamp:
            merged = merged._replace(max_retries=theirs.max_retries, max_retries_stamp=theirs.max_retries_stamp)
        if theirs.retry_delays_stamp > ours.retry_delays_stamp:
            merged = merged._replace(
                retry_delays_ms=theirs.retry_delays_ms, retry_delays_stamp=theirs.retry_delays_stamp
            )
        if merged == ours:
            return ours
        # Their deletion removes our copy of the settings. A group that reads a topic here is never deleted this way.
        is_newest = theirs.deleted_stamp >= max(merged.max_retries_stamp, merged.retry_delays_stamp)
        is_deleted = is_newest and not self._subscriptions.has_any(theirs.name)
        return merged._replace(deleted_stamp=theirs.deleted_stamp if is_deleted else 0)

    def _adopt_group(self, group: SharedGroup) -> None:
        settings = RetryPolicy(group.max_retries, group.retry_delays_ms)
        if group.deleted_stamp:
            self._subscriptions.delete_group(group.name)
        else:
            self._subscriptions.set_settings(group.name, settings)
        deleted = max(group.deleted_stamp, self._stamps.of_group(group.name).deleted)
        stamps = GroupStamps(max(group.max_retries_stamp, 0), max(group.retry_delays_stamp, 0), deleted)
        self._stamps.set_group(group.name, stamps)

    def _is_news(self, theirs: SharedSubscription) -> bool:
        topic = self._topics.find(theirs.topic)
        if topic is None or self._was_deleted(theirs):
            return False
        ours = self._subscriptions.find(theirs.group, theirs.topic, theirs.broadcast)
        return (
            ours is None
            or self._has_newer_filter(theirs, ours)
            or self._start_for(theirs, ours) is not None
            or self._started_earlier(theirs, ours)
        )

    def _was_deleted(self, theirs: SharedSubscription) -> bool:
        """Tell whether it is from before a deletion of its group, its topic or its member that has been made here."""
        deleted = max(
            self.group(theirs.group).deleted_stamp,
            self._stamps.topic_deleted(theirs.topic),
            self._stamps.member_removed(theirs.group, theirs.broadcast),
        )
        return deleted > 0 and max(theirs.filter_stamp, theirs.started_stamp) <= deleted

    def _has_newer_filter(self, theirs: SharedSubscription, ours: Subscription) -> bool:
        if theirs.filter is None:
            return False
        return ours.filter is None or theirs.filter_stamp > self._stamps.of_subscription(ours.id).filter

    def _start_for(self, theirs: SharedSubscription, ours: Subscription) -> int | None:
        """Return the time from which our subscription is to read, or None to leave its offsets alone."""
        if ours.started or not theirs.has_offsets:
            return None
        if theirs.start_ms is not None:
            return theirs.start_ms
        is_empty = not any(self._queues.ends(ours.topic_id, ours.queues))
        return 0 if is_empty else None

    def _started_earlier(self, theirs: SharedSubscription, ours: Subscription) -> bool:
        """Tell whether ours was started without asking their group, and so has skipped messages that it is owed."""
        stamps = self._stamps.of_subscription(ours.id)
        if not stamps.provisional_offsets or theirs.started_stamp == stamps.started:
            return False
        return theirs.start_ms is not None and stamps.start_ms is not None and theirs.start_ms < stamps.start_ms

    def _adopt_subscription(self, theirs: SharedSubscription, found: Starts | None) -> None:
        ours = self._subscriptions.ensure(theirs.group, theirs.topic, theirs.broadcast)
        stamps = self._stamps.of_subscription(ours.id)
        if self._has_newer_filter(theirs, ours):
            ours = ours.with_filter(theirs.filter)
            previous = theirs.previous_filter or ours.previous_filter
            ours = self._subscriptions.save(ours._replace(previous_filter=previous))
            stamps = stamps._replace(filter=theirs.filter_stamp)
        if (start_ms := self._start_for(theirs, ours)) is not None:
            self._consumer_groups.start(ours, start_ms, found)
            stamps = stamps._replace(started=theirs.started_stamp, start_ms=theirs.start_ms)
        elif self._started_earlier(theirs, ours):
            earlier = self._consumer_groups.offsets_at(ours, theirs.start_ms, found)
            offsets = self._rewind(ours, stamps.provisional_offsets, earlier)
            stamps = stamps._replace(
                started=theirs.started_stamp, start_ms=theirs.start_ms, provisional_offsets=offsets
            )
        self._stamps.set_subscription(ours.id, stamps)

    def _rewind(self, ours: Subscription, started_at: tuple[int, ...], earlier: tuple[int, ...]) -> tuple[int, ...]:
        """Make the messages between earlier offsets and our own start owed. Return where each queue now starts."""
        starts = []
        for queue, own_start in enumerate(started_at[: ours.queues]):
            kept_from, _ = self._queues.span(ours.topic_id, queue)  # retention may have passed what the leader found
            start = min(own_start, max(earlier[queue], kept_from))
            if start < own_start:
                self._consumer_groups.offsets.owe_again(ours, queue, start, own_start)
            starts.append(start)
        self._subscriptions.save(ours)  # so that its members hear of it
        return tuple(starts)
