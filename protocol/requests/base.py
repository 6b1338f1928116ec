"""What every request declares: its tag, its fields, its reply, the right that it needs and whether it writes.

A request's frame has the head (id, tag, *fields), and its reply's has (id, error or None, result). Replies come in any
order. Id 0 is the server's own: a `View`, or the error that ends the connection.
"""

from collections.abc import Collection
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

from msgspec.structs import replace

from mqcluster.protocol.auth.quotas import Creation, Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import Refused
from mqcluster.protocol.schema import Struct, from_plain

ReplyT = TypeVar("ReplyT")
Row = TypeVar("Row")


class Done(Struct):
    """The reply to a request that has nothing more to say. Like every reply, it can gain a field."""


class Rows(Struct, Generic[Row]):
    """A reply that is a list, or one page of a listing."""

    rows: tuple[Row, ...]


class Request(Struct, Generic[ReplyT]):
    """The base of every request. Its type argument is the type of the reply."""

    right: ClassVar[Right] = Right.PEERS
    # Whether it changes something that the caller must know about. If so, a lost reply is an `UnknownOutcome`.
    writes: ClassVar[bool] = False
    # The rate of its user's quota that it waits for, if it or its reply carries messages.
    traffic: ClassVar[Traffic | None] = None

    def named_topics(self) -> Collection[str]:
        """Return the topics that the request names. The user needs the right on each.

        The broker adds those that only its state can tell, such as the topics of a consumer group.
        """
        return ()

    def named_group(self) -> str | None:
        """Return the consumer group on all of whose topics the user needs the right, if there is one."""
        return None

    def creation(self) -> Creation | None:
        """Return the topic or group that the request creates if it is missing, which counts against a quota."""
        return None

    def is_write(self) -> bool:
        return self.writes

    def read_reply(self, plain: Any) -> ReplyT:
        """Check a decoded reply against its declaration, and return it as that type."""
        reply: ReplyT = from_plain(plain, reply_type(type(self)))
        return reply

    def check_supported(self, server: str, feature_level: int) -> None:
        """Refuse the request if the server is too old to know it."""
        if self.feature_level > feature_level:
            raise Refused(
                f"the request {type(self).__name__} needs feature level {self.feature_level}, and {server} has "
                f"level {feature_level}. Upgrade the brokers."
            )


class OperatorRequest(Request[ReplyT]):
    """An operator's change, which takes effect once even if a failover makes the client repeat it.

    Each has a field `token`: random text by which the broker knows a repeat. Callers leave it out, and the client
    fills it in.
    """

    right = Right.ADMIN
    writes = True

    def with_token(self, token: str) -> Self:
        return replace(self, token=token)


@cache
def reply_type(declaration: type) -> Any:
    """Return the type argument with which a request was declared."""
    (base,) = declaration.__orig_bases__  # type: ignore[attr-defined]
    (reply,) = get_args(base)
    return reply
