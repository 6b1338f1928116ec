"""Whether a user may make a request.

A request declares the right that it needs and the topics that it names. This module adds the topics that only the
state can tell, such as those of a consumer group or the one behind a message's id.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import trio

from mqcluster.cluster.auth.users import User
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import no_such_group
from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.reports import GroupStatus
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.requests.groups import (
    DeleteGroup,
    ListDeadLetters,
    PurgeDeadLetters,
    RedriveDeadLetters,
    RemoveMember,
)
from mqcluster.protocol.requests.members import MemberRequest
from mqcluster.protocol.requests.produce import CancelMessage, Send
from mqcluster.protocol.requests.request_reply import AwaitReplies
from mqcluster.protocol.requests.rocketmq import GroupTopicRequest
from mqcluster.protocol.requests.transactions import DecideTransactions
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.storage.log import CommitLog

Row = TypeVar("Row")


class ImpliedRights:
    """Looks up in the leader's state what a request concerns without naming it."""

    def __init__(self, machine: Machine, log: CommitLog) -> None:
        self._machine = machine
        self._subscriptions = machine.consumer_groups.subscriptions
        self._log = log

    def allows(self, user: User, request: Request[Any]) -> bool:
        """Tell whether a user has the request's right on every topic that it concerns without naming it."""

        def is_refused(topic: str) -> bool:
            return not user.may(request.right, topic)

        if (group := request.named_group()) is not None:
            return not self._reads(group, is_refused, user.prefixes(request.right))
        if isinstance(request, GroupTopicRequest):
            if request.topic == retry_topic(request.group):
                if not self._reads(request.group, _any_topic):
                    return not is_refused(request.topic)
            elif not request.is_write():
                return True
            # The members share one retry topic. So none may add a topic to the group unless it may read the others.
            return not self._reads(request.group, is_refused, user.prefixes(request.right))
        return not any(map(is_refused, self._topics(request)))

    def _topics(self, request: Request[Any]) -> Iterable[str]:
        match request:
            case MemberRequest():
                subscription = self._subscriptions.get(request.subscription_id)
                return () if subscription is None else (subscription.topic,)
            case CancelMessage():
                return self._topics_of_delayed_message(request.message_id)
            case DecideTransactions():
                return self._topics_of_transactions(verdict.transaction_id for verdict in request.verdicts)
        return ()

    def user_of_producer(self, producer_id: int) -> str:
        return self._machine.producers.get(producer_id).user

    def shows_group(self, user: User, group: str) -> bool:
        """A user sees a group that reads one of the user's topics. Any admin sees one that reads nothing."""
        if self._reads(group, _any_topic):
            return self._reads(group, lambda topic: user.may(Right.ANY, topic))
        return bool(user.admin)

    def check_group_is_shown(self, user: User, group: str) -> None:
        """A group that is hidden from the user gets the same answer as one that does not exist."""
        check_name("group", group)
        if self._subscriptions.find_settings(group) is None or not self.shows_group(user, group):
            raise no_such_group(group)

    def _reads(self, group: str, is_wanted: Callable[[str], bool], unwanted_prefixes: Sequence[str] = ()) -> bool:
        """Tell whether a group reads a wanted topic that needs a right.

        Its retry topic needs none, as long as the topics that its retries came from do, or are gone.
        """
        retries = retry_topic(group)
        first_of_group = self._subscriptions.first_of_group
        if first_of_group(group, lambda topic: topic != retries) is not None:
            found = first_of_group(group, lambda topic: topic != retries and is_wanted(topic), unwanted_prefixes)
            return found is not None
        found = first_of_group(group, is_wanted)
        return found is not None and not self._machine.tombstones.knows_every_source(retries, found.topic_id)

    def _topics_of_delayed_message(self, text_id: str) -> Iterable[str]:
        schedule = self._machine.schedule
        message_id = parse_id(self._log.identity.group_id, text_id)
        if message_id >= self._log.applied.end:
            return (EVERY_TOPIC,)  # it could be anybody's by the time that the request is applied
        if (delayed := schedule.batch_of(schedule.resolve(message_id))) is None:
            return ()
        return (self._machine.topics.name_of(delayed.topic_id) or EVERY_TOPIC,)  # a group's retry has no such name

    def _topics_of_transactions(self, transaction_ids: Iterable[int]) -> Iterator[str]:
        batch_end = 0
        for transaction_id in sorted(transaction_ids):
            if transaction_id >= self._log.applied.end:
                yield EVERY_TOPIC
            elif transaction_id >= batch_end and (half_batch := self._machine.transactions.find(transaction_id)):
                batch_end = half_batch.first_id + len(half_batch.states)
                yield half_batch.topic


def _any_topic(topic: str) -> bool:
    return True


def check_request(user: User, request: Request[Any], implied: Callable[[], ImpliedRights]) -> None:
    """Raise `AccessDenied` unless the user may make the request.

    `implied` is called only if the state is needed. Only a leader's is up to date, so other servers raise from it.
    """
    if user.peer:
        return
    right = request.right
    if right is Right.PEERS:
        raise AccessDenied(f"only brokers may make this request, and {user.name!r} is a user.")
    if right is not Right.LOGIN and not user.may(right, EVERY_TOPIC):
        _check_topics(user, request, implied)
    if isinstance(request, Send):
        _check_owner(user, implied().user_of_producer(request.producer_id))
    elif isinstance(request, AwaitReplies):
        _check_owner(user, request.caller.partition("/")[0])


_OF_AN_EXISTING_GROUP = (DeleteGroup, RemoveMember, ListDeadLetters, RedriveDeadLetters, PurgeDeadLetters)
_IMPLY_TOPICS = (MemberRequest, GroupTopicRequest, CancelMessage, DecideTransactions)


def _check_topics(user: User, request: Request[Any], implied: Callable[[], ImpliedRights]) -> None:
    right = request.right
    for topic in request.named_topics():
        if not user.may(right, topic):
            raise user.refusal(right, "all topics ('*')" if topic == EVERY_TOPIC else f"topic {topic!r:.140}")
    if not user.patterns(right):
        raise user.refusal(right, "any topic")
    if isinstance(request, _OF_AN_EXISTING_GROUP):
        implied().check_group_is_shown(user, request.group)
    needs_state = request.named_group() is not None or isinstance(request, _IMPLY_TOPICS)
    if needs_state and not implied().allows(user, request):
        raise user.refusal(right, "a topic that this request concerns")  # the user may not know which


def _check_owner(user: User, owner: str) -> None:
    if owner != user.name:
        raise AccessDenied(f"that producer or mailbox is not one of user {user.name!r}. Open a new client.")


def visible_status(user: User, status: GroupStatus) -> GroupStatus:
    """Leave out what concerns the topics that the user has no right on. Only an operator sees other users."""
    if not user.may(Right.ADMIN, EVERY_TOPIC):
        status = status._replace(slowed=tuple(each for each in status.slowed if each.user == user.name))
    visible = [usage for usage in status.largest_topics if user.may(Right.ANY, usage.name)]
    status = status._replace(largest_topics=tuple(visible))
    if status.held_by is None or user.may(Right.ANY, status.held_by.topic or EVERY_TOPIC):
        return status
    return status._replace(held_by=None)


async def first_visible_page(
    page: Sequence[Row], page_after: Callable[[Row], Awaitable[Sequence[Row]]], is_visible: Callable[[Row], bool]
) -> tuple[Row, ...]:
    """Return the rows of a page that a user may see. An empty page ends a listing, so go on past those with none."""
    while page:
        if visible := tuple(filter(is_visible, page)):
            return visible
        await trio.lowlevel.checkpoint()
        page = await page_after(page[-1])
    return ()
