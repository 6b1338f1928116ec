"""The settings that all broker groups of a cluster must agree on: the delay levels and the consumer groups.

Each broker group stores its own copy. This is the state machine's half of keeping the copies alike: it lists what this
group has, and adopts what another has that is newer. `settings_sync` carries the lists between the leaders.
"""

from mqcluster.cluster.state.commands_groups import AdoptSettings
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.stamps import Stamps
from mqcluster.cluster.state.subscriptions import GroupSettings, Subscription
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.requests.shared_settings import SettingsPage, SharedGroup, SharedLevels, SharedSubscription
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.format_constants import RETRY_TOPIC_PREFIX
from mqcluster.scheduler.state.levels import Levels
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues

# In place of a stamp: the value was never set, so any other prevails.
_UNSET = -1


class SharedSettings:
    """Describes this broker group's shared settings, and adopts another's."""

    def __init__(
        self, topics: Topics, queues: Queues, consumer_groups: ConsumerGroups, levels: Levels, stamps: Stamps
    ) -> None:
        self._topics = topics
        self._queues = queues
        self._consumer_groups = consumer_groups
        self._subscriptions = consumer_groups.subscriptions
        self._levels = levels
        self._stamps = stamps

    # Describing

    def levels(self) -> SharedLevels:
        current = self._levels.current
        return SharedLevels(current.levels_ms, self._levels.stamp if current.changes else _UNSET)

    def group(self, name: str) -> SharedGroup:
        default = GroupSettings()
        stamps = self._stamps.of_group(name)
        settings = self._subscriptions.find_settings(name) or default
        return SharedGroup(
            name,
            settings.max_retries,
            stamps.max_retries or (_UNSET if settings.max_retries == default.max_retries else 0),
            settings.retry_delays_ms,
            stamps.retry_delays or (_UNSET if settings.retry_delays_ms == default.retry_delays_ms else 0),
        )

    def subscription(self, subscription: Subscription) -> SharedSubscription:
        stamps = self._stamps.of_subscription(subscription.id)
        # RocketMQ's consumers set their offsets queue by queue, so no one time says where they started.
        chooses_its_start = (
            self._subscriptions.find(subscription.group, RETRY_TOPIC_PREFIX + subscription.group, "") is not None
            and not stamps.started
        )
        start_ms = stamps.start_ms if subscription.started and not chooses_its_start else None
        filter_ = None if subscription.filter is None else FilterSpec(*subscription.filter)
        name = (subscription.group, subscription.topic, subscription.broadcast)
        return SharedSubscription(
            *name, filter_, stamps.filter, stamps.started, start_ms, has_offsets=subscription.started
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
        for subscription in news.subscriptions:
            self._adopt_subscription(subscription)

    def _merged_group(self, theirs: SharedGroup) -> SharedGroup:
        merged = self.group(theirs.name)
        deleted = self._stamps.of_group(theirs.name).deleted or _UNSET
        if theirs.max_retries_stamp > max(merged.max_retries_stamp, deleted):
            merged = merged._replace(max_retries=theirs.max_retries, max_retries_stamp=theirs.max_retries_stamp)
        if theirs.retry_delays_stamp > max(merged.retry_delays_stamp, deleted):
            merged = merged._replace(
                retry_delays_ms=theirs.retry_delays_ms, retry_delays_stamp=theirs.retry_delays_stamp
            )
        return merged

    def _adopt_group(self, group: SharedGroup) -> None:
        self._subscriptions.configure(group.name, group.max_retries, group.retry_delays_ms)
        stamps = self._stamps.of_group(group.name)._replace(
            max_retries=max(group.max_retries_stamp, 0), retry_delays=max(group.retry_delays_stamp, 0)
        )
        self._stamps.set_group(group.name, stamps)

    def _is_news(self, theirs: SharedSubscription) -> bool:
        topic = self._topics.find(theirs.topic)
        if topic is None or self._was_deleted(theirs):
            return False
        ours = self._subscriptions.find(theirs.group, theirs.topic, theirs.broadcast)
        return ours is None or self._has_newer_filter(theirs, ours) or self._start_for(theirs, ours) is not None

    def _was_deleted(self, theirs: SharedSubscription) -> bool:
        deleted = self._stamps.of_group(theirs.group).deleted
        is_gone = deleted > 0 and self._subscriptions.find_settings(theirs.group) is None
        return is_gone and max(theirs.filter_stamp, theirs.started_stamp) <= deleted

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

    def _adopt_subscription(self, theirs: SharedSubscription) -> None:
        ours = self._subscriptions.ensure(theirs.group, theirs.topic, theirs.broadcast)
        stamps = self._stamps.of_subscription(ours.id)
        if self._has_newer_filter(theirs, ours):
            ours = self._subscriptions.save(ours._replace(filter=theirs.filter))
            stamps = stamps._replace(filter=theirs.filter_stamp)
        if (start_ms := self._start_for(theirs, ours)) is not None:
            self._consumer_groups.start(ours, start_ms)
            stamps = stamps._replace(started=theirs.started_stamp, start_ms=start_ms)
        self._stamps.set_subscription(ours.id, stamps)
