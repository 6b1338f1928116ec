"""Which right each request needs, and on which topics. A request without a rule is for peers alone."""

from collections.abc import Awaitable, Callable, Iterable
from operator import itemgetter
from typing import Any, Final, NamedTuple

import trio

from mqcluster.cluster.auth.users import ADMIN, ANY_RIGHT, CONSUME, EVERY_TOPIC, PRODUCE, User
from mqcluster.cluster.wiring import Service
from mqcluster.protocol.errors import AccessDenied, NotLeader
from mqcluster.protocol.groups import JOIN_INFO
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.reports import GroupStatus
from mqcluster.protocol.requests import Op, check_fields, check_number_rows
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.protocol.transactions import MAX_VERDICTS_PER_REQUEST

Arguments = tuple[Any, ...]
# Gives the service, or raises `NotLeader`: only the leader's state can say what an id stands for.
Leader = Callable[[], Service]
Topics = Callable[[Leader, Arguments], Iterable[str]]
Ask = Callable[[Arguments], Awaitable[Any]]

LOGIN: Final = "login"
PEERS: Final = "peers"


class Rule(NamedTuple):
    """The user needs the right on some topic, on each that the request names, and on each that it implies."""

    right: str
    names: Topics = lambda leader, arguments: ()
    implies: Topics = lambda leader, arguments: ()  # a refusal does not tell which these are
    # Returns the user whose producer or mailbox the request uses. No other may use it.
    owner: Callable[[Leader, Arguments], str] | None = None
    # Answers in place of `ask`, with only what the user may see.
    answer: Callable[[User, Leader, Ask, Arguments], Awaitable[Any]] | None = None


def named_at(place: int) -> Topics:
    return lambda leader, arguments: () if arguments[place] is None else (arguments[place],)


def every_topic(leader: Leader, arguments: Arguments) -> Iterable[str]:
    return (EVERY_TOPIC,)


def _of_batches(leader: Leader, arguments: Arguments) -> Iterable[str]:
    # The send itself refuses a header of another shape.
    return {header[0] for header in arguments[4] if type(header) is tuple and header and type(header[0]) is str}


def _of_application(leader: Leader, arguments: Arguments) -> Iterable[str]:
    return (check_fields(arguments[0], JOIN_INFO)[1],)


def _of_subscription(leader: Leader, arguments: Arguments) -> Iterable[str]:
    subscription = leader().machine.consumer_groups.subscriptions.get(arguments[0])
    return () if subscription is None else (subscription.topic,)


def _of_group(leader: Leader, arguments: Arguments) -> list[str]:
    """A group's own retry topic needs no right, as long as the topics that its retries came from do, or have gone."""
    machine, retries = leader().machine, retry_topic(arguments[0])
    subscriptions = machine.consumer_groups.subscriptions.of_group(arguments[0])
    return [subscription.topic for subscription in subscriptions if subscription.topic != retries] or [
        subscription.topic
        for subscription in subscriptions
        if not machine.tombstones.knows_every_source(retries, subscription.topic_id)
    ]


def _pulled(leader: Leader, arguments: Arguments) -> Iterable[str]:
    return () if arguments[1] == retry_topic(arguments[0]) else (arguments[1],)


def _behind_retries(leader: Leader, arguments: Arguments) -> Iterable[str]:
    return () if _pulled(leader, arguments) else _of_group(leader, arguments) or (arguments[1],)


def _of_pulling_group(leader: Leader, arguments: Arguments) -> Iterable[str]:
    """Its members share one retry topic. So none may add a topic unless it may read the others."""
    return _behind_retries(leader, arguments) or _of_group(leader, arguments)


def _subscribed(leader: Leader, arguments: Arguments) -> Iterable[str]:
    topics = [check_fields(fields, (str, str, str))[0] for fields in arguments[3]]
    return [topic for topic in topics if topic != retry_topic(arguments[0])] or topics


def _of_waiting_message(leader: Leader, arguments: Arguments) -> Iterable[str]:
    service = leader()
    schedule, log = service.machine.schedule, service.node.log
    message_id = parse_id(log.identity.group_id, arguments[0])
    if message_id >= log.applied.end:
        return (EVERY_TOPIC,)  # it could be anybody's by the time that the request is applied
    if (delayed := schedule.batch_of(schedule.resolve(message_id))) is None:
        return ()
    return (service.machine.topics.name_of(delayed.topic_id) or EVERY_TOPIC,)  # a group's retry has no such name


def _of_transactions(leader: Leader, arguments: Arguments) -> Iterable[str]:
    service, end = leader(), 0
    verdicts = check_number_rows(arguments[0][:MAX_VERDICTS_PER_REQUEST], 3)  # with more, it is refused anyway
    for transaction_id in sorted(verdict[0] for verdict in verdicts):
        if transaction_id >= service.node.log.applied.end:
            yield EVERY_TOPIC
        elif transaction_id >= end and (half_batch := service.machine.transactions.find(transaction_id)):
            end = half_batch.first_id + len(half_batch.states)
            yield half_batch.topic


def _user_of_producer(leader: Leader, arguments: Arguments) -> str:
    return leader().machine.producers.get(arguments[0]).user


def _user_of_mailbox(leader: Leader, arguments: Arguments) -> str:
    return str(arguments[0]).partition("/")[0]


async def _first_page_with(visible: Callable[[Any], bool], name_of: Callable[[Any], str], ask: Ask, after: str) -> Any:
    """An empty page ends a listing, so go on past those that show nothing."""
    while page := await ask((after,)):
        if shown := list(filter(visible, page)):
            return shown
        after = name_of(page[-1])
        await trio.lowlevel.checkpoint()
    return page


async def _list_topics(user: User, leader: Leader, ask: Ask, arguments: Arguments) -> Any:
    return await _first_page_with(lambda row: user.may(ANY_RIGHT, row[0]), itemgetter(0), ask, *arguments)


async def _list_routes(user: User, leader: Leader, ask: Ask, arguments: Arguments) -> Any:
    return await _first_page_with(lambda row: user.may(ANY_RIGHT, row[0].split()[0]), itemgetter(0), ask, *arguments)


async def _list_groups(user: User, leader: Leader, ask: Ask, arguments: Arguments) -> Any:
    return await _first_page_with(lambda group: _sees_group(user, leader, group), str, ask, *arguments)


async def _show_group(user: User, leader: Leader, ask: Ask, arguments: Arguments) -> Any:
    info = await ask(arguments)
    if not _sees_group(user, leader, info.name):
        raise _refusal(user, ANY_RIGHT, "a topic of this group")
    return info._replace(
        feeds=tuple(subscription for subscription in info.feeds if user.may(ANY_RIGHT, subscription.topic))
    )


def visible_status(user: User, status: GroupStatus) -> GroupStatus:
    hold = status.held_by
    return status if hold is None or user.may(ANY_RIGHT, hold.topic or EVERY_TOPIC) else status._replace(held_by=None)


def _sees_group(user: User, leader: Leader, group: str) -> bool:
    topics = _of_group(leader, (group,))
    return any(user.may(ANY_RIGHT, topic) for topic in topics) if topics else bool(user.admin)


RULES: dict[int, Rule] = {
    Op.WATCH: Rule(LOGIN),
    Op.ABANDON: Rule(LOGIN),
    Op.PULSE: Rule(LOGIN),
    Op.STATUS: Rule(LOGIN),
    Op.WRITTEN_GROUPS: Rule(LOGIN),
    Op.GATEWAY: Rule(LOGIN),
    Op.DASHBOARD_LINK: Rule(LOGIN),  # the link gives only the rights of the user who asks
    # Sending
    Op.OPEN_PRODUCER: Rule(PRODUCE),
    Op.ROUTE: Rule(PRODUCE, named_at(0)),
    Op.SEND: Rule(PRODUCE, _of_batches, owner=_user_of_producer),
    Op.CANCEL: Rule(PRODUCE, implies=_of_waiting_message),
    Op.DECIDE: Rule(PRODUCE, implies=_of_transactions),
    Op.CHECKS: Rule(PRODUCE),  # the handler lends only those of the user's topics
    Op.END_CHECKS: Rule(PRODUCE),
    Op.AWAIT_REPLIES: Rule(PRODUCE, owner=_user_of_mailbox),
    # Reading
    Op.SEEK: Rule(CONSUME, named_at(0)),
    Op.FETCH: Rule(CONSUME, named_at(0)),
    Op.SYNC: Rule(CONSUME, _of_application),
    Op.POLL: Rule(CONSUME, implies=_of_subscription),
    Op.SETTLE: Rule(CONSUME, implies=_of_subscription),
    Op.DEAD_LETTERS: Rule(CONSUME, implies=_of_group),
    Op.FIND_MESSAGES: Rule(CONSUME, named_at(0)),
    Op.SHOW_MESSAGE: Rule(CONSUME),  # the handler checks the message's topic
    Op.REPLY: Rule(CONSUME),
    Op.ATTEND: Rule(CONSUME, _subscribed, _of_group),
    Op.DEPART: Rule(CONSUME),  # it ends only what came over the same connection
    Op.LIST_MEMBERS: Rule(CONSUME, implies=_of_group),
    Op.FIND_PLACE: Rule(CONSUME, named_at(0)),
    Op.READ_QUEUE: Rule(CONSUME, _pulled, _behind_retries),
    Op.GET_OFFSET: Rule(CONSUME, _pulled, _behind_retries),
    Op.SET_OFFSETS: Rule(CONSUME, _pulled, _of_pulling_group),
    Op.LOCK_QUEUES: Rule(CONSUME, _pulled, _of_pulling_group),
    Op.SEND_BACK: Rule(CONSUME, _pulled, _of_pulling_group),
    # Looking
    Op.STORED_AT: Rule(ANY_RIGHT, named_at(0)),
    Op.LIST_TOPICS: Rule(ANY_RIGHT, answer=_list_topics),
    Op.LOCATE: Rule(ANY_RIGHT, named_at(0)),
    Op.LIST_ROUTES: Rule(ANY_RIGHT, answer=_list_routes),
    Op.SHOW_TOPIC: Rule(ANY_RIGHT, named_at(0)),
    Op.LIST_GROUPS: Rule(ANY_RIGHT, answer=_list_groups),
    Op.SHOW_GROUP: Rule(ANY_RIGHT, answer=_show_group),
    Op.SUMMARY: Rule(ANY_RIGHT),  # the handler counts only the user's topics
    # Looking after topics
    Op.PLACE_TOPIC: Rule(ADMIN, named_at(0)),
    Op.SHRINK_TOPIC: Rule(ADMIN, named_at(0)),
    Op.DELETE_TOPIC: Rule(ADMIN, named_at(0)),
    Op.UPDATE_GROUP: Rule(ADMIN, named_at(3), _of_group),
    Op.RESET_GROUP: Rule(ADMIN, named_at(1)),
    Op.DELETE_GROUP: Rule(ADMIN, implies=_of_group),
    Op.REDRIVE: Rule(ADMIN, implies=_of_group),
    Op.PURGE: Rule(ADMIN, implies=_of_group),
    Op.LIST_TRANSACTIONS: Rule(ADMIN),  # the handler lists only those of the user's topics
    # Looking after brokers
    Op.SCHEDULE_STATUS: Rule(ADMIN, every_topic),
    Op.SET_LEVELS: Rule(ADMIN, every_topic),
    Op.TRANSFER: Rule(ADMIN, every_topic),
    Op.LEAVE: Rule(ADMIN, every_topic),
    Op.SCRUB: Rule(ADMIN, every_topic),
    Op.BACKUP: Rule(ADMIN, every_topic),
    Op.LIST_CLIENTS: Rule(ADMIN, every_topic),
    Op.REGISTER: Rule(PEERS),
    Op.REGISTER_ROWS: Rule(PEERS),
    Op.ADMIT: Rule(PEERS),
    Op.REPORT_LEVELS: Rule(PEERS),
    Op.SHARED_SETTINGS: Rule(PEERS),
    Op.READ_STATE: Rule(PEERS),
    Op.READ_LOG: Rule(PEERS),
}


def _no_leader() -> Service:
    raise NotLeader("this server holds no messages")


def check_request(user: User, op: int, arguments: Arguments, leader: Leader = _no_leader) -> None:
    """Raise `AccessDenied` unless the user may make this request, whose arguments have the right types."""
    if user.peer:
        return
    rule = RULES.get(op) or Rule(PEERS)
    if rule.right == PEERS:
        raise AccessDenied(f"only brokers may make this request, and {user.name!r} is a user.")
    if rule.right != LOGIN and not user.may(rule.right, EVERY_TOPIC):
        _check_topics(user, rule, arguments, leader)
    if rule.owner is not None and rule.owner(leader, arguments) != user.name:
        raise AccessDenied(f"that producer or mailbox is not one of user {user.name!r}. Open a new client.")


def _check_topics(user: User, rule: Rule, arguments: Arguments, leader: Leader) -> None:
    right = rule.right
    for topic in rule.names(leader, arguments):
        if not user.may(right, topic):
            raise _refusal(user, right, "all topics ('*')" if topic == EVERY_TOPIC else f"topic {topic!r:.140}")
    if not user.patterns(right):
        raise _refusal(user, right, "any topic")
    if not all(user.may(right, topic) for topic in rule.implies(leader, arguments)):
        raise _refusal(user, right, "a topic that this request concerns")


def answer_request(user: User, op: int, arguments: Arguments, ask: Ask, leader: Leader = _no_leader) -> Awaitable[Any]:
    """Return `ask(arguments)`, less what the user may not see, for a request that has been checked."""
    answer = None if user.may(ADMIN, EVERY_TOPIC) else RULES[op].answer
    return ask(arguments) if answer is None else answer(user, leader, ask, arguments)


def _refusal(user: User, right: str, where: str) -> AccessDenied:
    lacks, option = (
        ("has no right", f"{PRODUCE} PATTERN, or --{CONSUME}")
        if right == ANY_RIGHT
        else (f"lacks the {right} right", right)
    )
    return AccessDenied(
        f"user {user.name!r} {lacks} on {where}. An operator can grant it with: "
        f"mqcluster user grant {user.name} --{option} PATTERN"
    )
