"""The untyped form of the requests: tag numbers, and tuples that are checked by type."""

from itertools import chain
from types import NoneType
from typing import Any, Final

from mqcluster.protocol.errors import ProtocolError

Types = tuple[type | tuple[type, ...], ...]


class Op:
    WATCH: Final = 1
    OPEN_PRODUCER: Final = 2
    SEND: Final = 3
    ROUTE: Final = 4
    FETCH: Final = 5
    SEEK: Final = 6
    ABANDON: Final = 7
    PULSE: Final = 8
    LOCATE: Final = 9
    STATUS: Final = 10
    TRANSFER: Final = 11
    LEAVE: Final = 12
    SCRUB: Final = 13
    PLACE_TOPIC: Final = 14
    LIST_TOPICS: Final = 15
    SHOW_TOPIC: Final = 16
    CANCEL: Final = 20
    SCHEDULE_STATUS: Final = 21
    SET_LEVELS: Final = 22
    DELETE_TOPIC: Final = 17
    SHRINK_TOPIC: Final = 18
    LIST_CLIENTS: Final = 19
    SYNC: Final = 30
    POLL: Final = 31
    SETTLE: Final = 32
    LIST_GROUPS: Final = 33
    SHOW_GROUP: Final = 34
    UPDATE_GROUP: Final = 35
    RESET_GROUP: Final = 36
    DELETE_GROUP: Final = 37
    DEAD_LETTERS: Final = 38
    REDRIVE: Final = 39
    PURGE: Final = 40
    DECIDE: Final = 50
    CHECKS: Final = 51
    LIST_TRANSACTIONS: Final = 52
    END_CHECKS: Final = 53
    AWAIT_REPLIES: Final = 60
    REPLY: Final = 61
    BACKUP: Final = 70
    FIND_MESSAGES: Final = 80
    SHOW_MESSAGE: Final = 81
    SUMMARY: Final = 85
    DASHBOARD_LINK: Final = 86
    WRITTEN_GROUPS: Final = 87
    # For pulling groups, and the gateway that speaks for them.
    GATEWAY: Final = 120
    ATTEND: Final = 121
    DEPART: Final = 122
    LIST_MEMBERS: Final = 123
    LOCK_QUEUES: Final = 124
    READ_QUEUE: Final = 125
    GET_OFFSET: Final = 126
    SET_OFFSETS: Final = 127
    SEND_BACK: Final = 128
    STORED_AT: Final = 129
    FIND_PLACE: Final = 130
    # Between brokers.
    ADMIT: Final = 100
    REPORT_LEVELS: Final = 140
    SHARED_SETTINGS: Final = 141
    READ_STATE: Final = 101
    READ_LOG: Final = 102
    # From a broker to a name server.
    REGISTER: Final = 110
    REGISTER_ROWS: Final = 111
    # From a client to a name server.
    LIST_ROUTES: Final = 112


# An operator's change ends with a token: random text by which a broker knows a repeat of the same request.
ARGUMENTS: dict[int, Types] = {
    Op.WATCH: (str,),  # the client's name
    Op.OPEN_PRODUCER: (),
    Op.SEND: (int, int, int, bool, tuple),  # producer, sequence, floor, chained, batch headers
    Op.LOCATE: (str,),  # topic
    Op.ROUTE: (str, tuple),  # topic, and the layout that it gets if this group has no queues of it
    # The topic, its id and number of queues, (queue, offset) pairs, the filter, and the seconds to wait.
    Op.FETCH: (str, int, int, tuple, str, str, float),
    Op.SEEK: (str, (int, NoneType)),  # topic, time in ms (None: the end)
    Op.ABANDON: (int,),  # the id of a request whose reply is no longer wanted
    Op.PULSE: (),  # says that the client is alive; the server answers with a heartbeat
    Op.STATUS: (),
    Op.TRANSFER: (str,),  # address
    Op.LEAVE: (str,),  # address
    Op.SCRUB: (),
    Op.PLACE_TOPIC: (str, tuple, (int, NoneType), str),  # topic, layout, how many queues this group reads at least
    Op.SHRINK_TOPIC: (str, int, bool, str),  # topic, how many queues are to be read, whether only to check
    Op.LIST_CLIENTS: (str,),  # the key to list after
    Op.LIST_TOPICS: (str,),  # the name to list after
    Op.SHOW_TOPIC: (str,),  # topic
    Op.CANCEL: (str,),  # message id
    Op.SCHEDULE_STATUS: (),
    Op.SET_LEVELS: (tuple, str),  # delays in ms
    Op.DELETE_TOPIC: (str, int),  # topic, topic id
    Op.SYNC: (tuple, tuple, float),  # the member's application, what it was last told, seconds to wait
    Op.POLL: (int, str, tuple, int, float),  # feed, member, (stream, epoch, cursor), credit, seconds to wait
    Op.SETTLE: (int, str, tuple, tuple, tuple, tuple),  # feed, member, failures, acks, trials, releases
    Op.LIST_GROUPS: (str,),  # the name to list after
    Op.SHOW_GROUP: (str,),
    Op.UPDATE_GROUP: (str, (int, NoneType), (tuple, NoneType), (str, NoneType), (tuple, NoneType), str),
    Op.RESET_GROUP: (str, str, (int, NoneType), str),  # group, topic, time in ms (None: the end)
    Op.DELETE_GROUP: (str, str),
    Op.DEAD_LETTERS: (str, int, int),  # group, and the feed and message to start at
    Op.REDRIVE: (str, (str, NoneType), str),  # group, one message's id
    Op.PURGE: (str, (str, NoneType), str),
    Op.DECIDE: (tuple,),  # verdicts
    Op.CHECKS: (str, str),  # producer group, checker
    Op.END_CHECKS: (str,),  # checker
    Op.LIST_TRANSACTIONS: (int,),  # the id to start at
    Op.AWAIT_REPLIES: (str, bool),  # caller, whether to wait
    Op.REPLY: (str, int, (str, NoneType)),  # caller, correlation id, error; blob: the reply
    Op.BACKUP: (),
    Op.FIND_MESSAGES: (str, str, int, int, int, int),  # topic, key, since in ms, limit, and the cursor's two parts
    Op.SHOW_MESSAGE: (str,),  # message id
    Op.SUMMARY: (str,),  # what the names of its rows must contain
    Op.DASHBOARD_LINK: (float,),  # for how many seconds it is valid
    Op.WRITTEN_GROUPS: (),
    Op.GATEWAY: (),
    # The group, the caller's number for the member, its name and subscriptions, broadcast, what it was last told.
    Op.ATTEND: (str, int, str, tuple, bool, tuple),
    Op.DEPART: (str, int),  # group, the caller's number for the member
    Op.LIST_MEMBERS: (str,),  # group
    Op.LOCK_QUEUES: (str, str, str, tuple, bool),  # group, topic, member, queues, whether to take or give back
    # The group, topic, queue and offset, the filter (None: the group's), credit, and the seconds to wait.
    Op.READ_QUEUE: (str, str, int, int, (tuple, NoneType), int, float),
    Op.GET_OFFSET: (str, str, int),  # group, topic, queue
    Op.SET_OFFSETS: (str, str, tuple, bool),  # group, topic, (queue, offset) pairs, whether only to move forward
    # The group, topic, (id, queue, offset, attempt), columns' size, delay level, most retries, and a token by which
    # a repeat after a failover is known; blob: the message.
    Op.SEND_BACK: (str, str, tuple, int, int, int, str),
    Op.FIND_PLACE: (str, int),  # topic, position
    Op.STORED_AT: (str, tuple),  # topic, (queue, offset) pairs
    Op.ADMIT: (str, str, str),  # group id, member id, address
    Op.REPORT_LEVELS: (str, str, (tuple, NoneType), bool),  # group id, address, delays in ms, whether it is new
    Op.SHARED_SETTINGS: (tuple, tuple, str),  # scope, cursor, the version that the caller has
    Op.READ_STATE: (str, int, int),  # group id, and the addresses between which the caller has the log
    Op.READ_LOG: (str, int, int),  # group id, from address, to address
    Op.REGISTER: (tuple,),  # a `Registration`
    Op.REGISTER_ROWS: (int, bool, tuple),  # which table, whether to empty it first, (key, row or None) pairs
    Op.LIST_ROUTES: (str,),  # the key to list after
}


_INT_LIMIT = 2**63


def check_fields(fields: Any, types: Types) -> tuple[Any, ...]:
    """Return `fields` if it is an array of exactly these types."""
    if type(fields) is not tuple or len(fields) != len(types):
        raise ProtocolError(f"expected an array of {len(types)} fields, but got {fields!r:.80}")
    for field, expected in zip(fields, types, strict=False):
        kind = type(field)
        if kind is not expected and not (isinstance(expected, tuple) and kind in expected):
            raise ProtocolError(f"a field has the wrong type: {field!r:.80}")
        if kind is int and not 0 <= field < _INT_LIMIT:
            raise ProtocolError(f"a field is out of range: {field}")
    return fields


def read_request(head: tuple[Any, ...]) -> tuple[int, int, tuple[Any, ...]]:
    """Return a request's id, its op, and its arguments, which have the right types."""
    request_id, op = check_fields(head[:2], (int, int))
    if op not in ARGUMENTS:
        raise ProtocolError(f"request {op} is unknown to this server. Upgrade it.")
    return request_id, op, check_fields(head[2:], ARGUMENTS[op])


def check_number_rows(rows: tuple[Any, ...], width: int) -> tuple[tuple[int, ...], ...]:
    """`check_fields` for many rows of whole numbers, with its loops in C."""
    if rows:
        shaped = set(map(type, rows)) == {tuple} and set(map(len, rows)) == {width}
        numbers = list(chain.from_iterable(rows)) if shaped else []
        if set(map(type, numbers)) != {int} or min(numbers) < 0 or max(numbers) >= _INT_LIMIT:
            raise ProtocolError(f"expected arrays of {width} whole numbers, but got {rows[:3]!r:.80}")
    return rows
