"""How a leader learns the shared settings from the other broker groups of its cluster.

It asks at the moments when being out of date would lose a message: when its group gets a topic, and before a consumer
group is given its first offsets in one. It also asks the groups in turn, as a duty, which makes up for any that was
down at such a moment.
"""

import logging
import secrets
from collections.abc import Callable, Collection
from typing import NamedTuple

import trio

from mqcluster.cluster.leader.starts import find_starts
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands_groups import AdoptSettings
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topics import HERE
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import Conflict, Error
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.requests.shared_settings import (
    ListSharedSettings,
    SettingsCursor,
    SettingsPage,
    SettingsScope,
    SharedSettingsReply,
    SharedSubscription,
)
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals

logger = logging.getLogger("mqcluster.cluster")

_ROWS_PER_PAGE = 100
_QUEUES_PER_COMMAND = 512
_DUTY_PERIOD_S = 1.0
# A request waits for no more groups than this, however large the cluster is. The duty asks the rest.
_GROUPS_PER_REQUEST = 3
# How long a group has for each answer. One that fails is then left to the duty for a while, and delays no request.
_ANSWER_S = 1.0
_DOWN_S = 10.0
# How long the groups that a topic is in have, before a request to extend it to this one is refused.
_REQUIRED_S = 5.0
_RETRY_S = 0.1


class _Adopted(NamedTuple):
    """The version of another group's listing that was last adopted in full, and the topics that were here then."""

    version: str = ""
    topics_created: int = 0


class SettingsSync:
    """Answers the other broker groups' questions, and asks its own."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        machine: Machine,
        credentials: Credentials,
        group_name: str,
        other_groups: Callable[[], tuple[Listing, ...]],
        other_groups_changed: Signal,
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._group_name = group_name
        self._other_groups = other_groups
        self._other_groups_changed = other_groups_changed
        self._credentials = credentials
        self._shared = machine.shared_settings
        self._subscriptions = machine.consumer_groups.subscriptions
        self._topics = machine.topics
        self._queues = machine.queues
        self._levels = machine.levels
        self._term_id = secrets.token_hex(8)
        self._down_until: dict[str, float] = {}
        self._settings_changes = 0
        self._topics_created = 0

    def note_settings_changed(self) -> None:
        self._settings_changes += 1

    def note_topic_created(self) -> None:
        self._topics_created += 1

    # Answering

    @handles(ListSharedSettings)
    async def answer(self, request: ListSharedSettings, exchange: Exchange) -> SharedSettingsReply:
        version = f"{self._term_id} {self._settings_changes} {self._levels.current.changes}"
        if version == request.known_version:
            return SharedSettingsReply(version, SettingsPage(None, (), ()), None, self._time.latest_ms())
        page, following = self._page_at(request.scope, request.cursor)
        return SharedSettingsReply(version, page, following, self._time.latest_ms())

    def _page_at(self, scope: SettingsScope, cursor: SettingsCursor) -> tuple[SettingsPage, SettingsCursor | None]:
        """Return a page, and where the next one starts."""
        if scope.group:
            subscription = self._subscriptions.find(scope.group, scope.topic, scope.broadcast)
            return self._page([scope.group], [] if subscription is None else [subscription]), None
        if not scope.topic and cursor.after_group is not None:
            names = self._shared.groups_after(cursor.after_group, _ROWS_PER_PAGE)
            return self._page(names, []), SettingsCursor(names[-1] if names else None)
        topic = self._topics.find(scope.topic)
        if scope.topic and topic is None:
            return self._page([], []), None
        topic_id = None if topic is None else topic.id
        subscriptions = self._subscriptions.subscriptions_after(cursor.after_subscription, topic_id, _ROWS_PER_PAGE)
        is_full = len(subscriptions) == _ROWS_PER_PAGE
        following = SettingsCursor(None, subscriptions[-1].topic_key) if is_full else None
        return self._page({subscription.group for subscription in subscriptions}, subscriptions), following

    def _page(self, group_names: Collection[str], subscriptions: list[Subscription]) -> SettingsPage:
        groups = tuple(map(self._shared.group, group_names))
        lasting = [each for each in subscriptions if each.temporary_member is None]
        return SettingsPage(self._shared.levels(), groups, tuple(map(self._shared.subscription, lasting)))

    # Asking

    async def catch_up(self, scope: SettingsScope) -> bool:
        """Adopt what a few groups that are up have. Return whether each other group that has the topic answered."""
        layout = self._topics.layout(scope.topic)
        unheard = set(layout.written_groups() if layout else ()) - {HERE}
        up = [each for each in self._other_groups() if self._down_until.get(each.name, 0.0) <= trio.current_time()]
        holders_first = sorted(up, key=lambda listing: listing.name not in unheard)
        answers: list[SharedSettingsReply] = []

        async def ask(listing: Listing) -> None:
            if pages := await self._ask_group(listing, scope):
                answers.extend(pages)
                unheard.discard(listing.name)

        async with trio.open_nursery() as nursery:
            for listing in holders_first[:_GROUPS_PER_REQUEST]:
                nursery.start_soon(ask, listing)
        await self._adopt(answers)
        return not unheard

    async def catch_up_with(self, group_names: Collection[str], topic: str) -> None:
        """Adopt what these broker groups have for a topic, or refuse the request."""
        give_up_at = trio.current_time() + _REQUIRED_S
        for name in group_names:
            while True:
                listing = next((listing for listing in self._other_groups() if listing.name == name), None)
                if listing is not None and (answers := await self._ask_group(listing, SettingsScope(topic))):
                    break
                if trio.current_time() > give_up_at:
                    raise self._cannot_take(topic, name, is_listed=listing is not None)
                await trio.sleep(_RETRY_S)
            await self._adopt(answers)

    def _cannot_take(self, topic: str, other_group: str, *, is_listed: bool) -> Conflict:
        problem = (
            "It cannot reach that group's leader. Start that group, and try again."
            if is_listed
            else "No name server has told it of that group. Start the brokers of both with the same --namesrv."
        )
        return Conflict(
            f"broker group {self._group_name!r} cannot take topic {topic!r} until it has copied "
            f"the topic's consumer groups from broker group {other_group!r}. {problem}"
        )

    async def keep_up(self) -> None:
        """The leader's duty. It asks a group that is new to it at once, and the others one a second."""
        adopted: dict[str, _Adopted] = {}
        asked: set[str] = set()
        next_index = 0
        while True:
            if listings := self._other_groups():
                next_index = (next_index + 1) % len(listings)
                for listing in [each for each in listings if each.name not in asked] or [listings[next_index]]:
                    adopted[listing.name] = await self._adopt_all(listing, adopted.get(listing.name, _Adopted()))
            asked = {listing.name for listing in listings}
            with trio.move_on_after(_DUTY_PERIOD_S):
                while self._other_groups() == listings:
                    await self._other_groups_changed.wait()

    async def _adopt_all(self, listing: Listing, before: _Adopted) -> _Adopted:
        """Subscriptions of topics that are not here are passed over, so a new topic calls for a new listing."""
        topics_created = self._topics_created
        known_version = before.version if before.topics_created == topics_created else ""
        answers = await self._ask_group(listing, SettingsScope(), known_version)
        await self._adopt(answers)
        return _Adopted(answers[0].version, topics_created) if answers else before

    async def _ask_group(
        self, listing: Listing, scope: SettingsScope, known_version: str = ""
    ) -> list[SharedSettingsReply]:
        """Return its whole listing, or nothing. All its brokers are asked together, since any may be frozen."""
        answers: list[SharedSettingsReply] = []

        async def ask(address: str) -> None:
            try:
                with trio.move_on_after(_ANSWER_S) as patience:
                    async with connect_to(address, self._credentials) as (connection, introduction):
                        if introduction.group_id == listing.id:
                            answers[:] = await self._read_listing(connection, scope, known_version, patience)
                            nursery.cancel_scope.cancel()
            except Error as error:
                logger.debug("%s did not give its shared settings: %s", address, error)

        async with trio.open_nursery() as nursery:
            for address in listing.members:
                nursery.start_soon(ask, address)
        self._down_until[listing.name] = 0.0 if answers else trio.current_time() + _DOWN_S
        return answers

    async def _read_listing(
        self, connection: Connection, scope: SettingsScope, known_version: str, patience: trio.CancelScope
    ) -> list[SharedSettingsReply]:
        answers: list[SharedSettingsReply] = []
        cursor: SettingsCursor | None = SettingsCursor()
        while cursor is not None:
            asked_ms = self._time.earliest_ms()
            answer = await connection.ask(ListSharedSettings(scope, cursor, known_version))
            # Their clock was read between these two readings of ours. Assume no more skew than that proves.
            skew_ms = min(max(0, asked_ms - answer.now_ms), self._time.latest_ms() - answer.now_ms)
            answers.append(answer._replace(page=_with_starts_moved(answer.page, skew_ms)))
            cursor = answer.next
            patience.relative_deadline = _ANSWER_S
        return answers

    async def _adopt(self, answers: list[SharedSettingsReply]) -> None:
        for answer in answers:
            await self._adopt_page(answer.page)

    async def _adopt_page(self, page: SettingsPage) -> None:
        news = self._shared.news_in(page)
        if news.levels is not None or news.groups:
            await self._proposals.execute(AdoptSettings(news._replace(subscriptions=())))
        for subscriptions in self._in_portions(news.subscriptions):
            starts = [
                await find_starts(self._queues, self._topics.find(each.topic), each.start_ms) for each in subscriptions
            ]
            await self._proposals.execute(AdoptSettings(SettingsPage(None, (), tuple(subscriptions)), starts))
        await trio.lowlevel.checkpoint()

    def _in_portions(self, subscriptions: tuple[SharedSubscription, ...]) -> list[list[SharedSubscription]]:
        """Starting a subscription costs a write for each queue."""
        portions: list[list[SharedSubscription]] = []
        queues = _QUEUES_PER_COMMAND
        for subscription in subscriptions:
            if queues >= _QUEUES_PER_COMMAND:
                portions.append([])
                queues = 0
            topic = self._topics.find(subscription.topic)
            portions[-1].append(subscription)
            queues += 0 if topic is None else topic.queues
        return portions


def _with_starts_moved(page: SettingsPage, by_ms: int) -> SettingsPage:
    """Put the times at which subscriptions start on this group's clock."""
    subscriptions = [
        each._replace(start_ms=max(0, each.start_ms + by_ms)) if each.start_ms else each for each in page.subscriptions
    ]
    return page._replace(subscriptions=tuple(subscriptions))
