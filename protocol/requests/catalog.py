"""Every request, by its tag. A request is listed here by being declared in one of the modules below."""

from collections.abc import Sequence
from typing import Any

from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.requests import (
    brokers,
    fetch,
    groups,
    lookups,
    members,
    name_server,
    produce,
    replication,
    request_reply,
    rocketmq,
    schedules,
    sessions,
    shared_settings,
    statistics,
    topics,
    transactions,
)
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.schema import from_plain

_SUBJECTS = (
    brokers,
    fetch,
    groups,
    lookups,
    members,
    name_server,
    produce,
    replication,
    request_reply,
    rocketmq,
    schedules,
    sessions,
    shared_settings,
    statistics,
    topics,
    transactions,
)


def _requests_by_tag() -> dict[int, type[Request[Any]]]:
    by_tag: dict[int, type[Request[Any]]] = {}
    for subject in _SUBJECTS:
        for value in vars(subject).values():
            if isinstance(value, type) and issubclass(value, Request):
                tag = value.__struct_config__.tag
                if isinstance(tag, int) and by_tag.setdefault(tag, value) is not value:
                    raise TypeError(f"{value.__name__} and {by_tag[tag].__name__} both have tag {tag}")
    return by_tag


REQUESTS = _requests_by_tag()


def read_request_id(head: Sequence[Any]) -> int:
    """Return the id that a frame's head starts with. Without one, not even an error can be sent in reply."""
    if len(head) < 2 or type(head[0]) is not int or not 0 <= head[0] < 2**63:
        raise ProtocolError(f"a request must start with its id and its tag, but got {head[:2]!r:.80}")
    return head[0]


def read_request(head: Sequence[Any]) -> Request[Any]:
    """Return the request that follows the id."""
    tag = head[1]
    if type(tag) is not int or tag not in REQUESTS:
        raise ProtocolError(f"request {tag!r:.40} is unknown to this server. Upgrade it.")
    return from_plain(head[1:], REQUESTS[tag])
