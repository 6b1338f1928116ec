"""What the gateway keeps for one connection, and what a handler is given."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from mqcluster.gateway.rocketmq.checked_producers import CheckedProducers
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq_grpc.http2 import Call
from mqcluster.gateway.rocketmq_grpc.member import Member, MemberKey, no_longer_held
from mqcluster.gateway.rocketmq_grpc.shapes import Shape
from mqcluster.protocol.errors import LimitExceeded

MAX_MEMBERS = 1024
_IDLE_MEMBER_S = 120.0


class CheckRecipient(NamedTuple):
    """Where the back-checks of one of a producer's topics go."""

    telemetry: Call
    topic: Shape  # as the producer names it


@dataclass
class Telemetry:
    """A client's stream for commands, and the topics whose back-checks go there."""

    call: Call
    checked_topics: set[str] = field(default_factory=set)
    until_end: ExitStack = field(default_factory=ExitStack)


class ClientState:
    """One connection's members of consumer groups, and its streams for commands.

    Several producers and consumers of one program may share the connection. Each has an id of its own.
    """

    def __init__(self, hosts: bytes, start_member: Callable[[Member], None]) -> None:
        self.hosts = hosts  # the client's address and the gateway's, for its messages' stamps
        self.telemetries: dict[bytes, Telemetry] = {}  # by client id
        self.checked_count = 0  # the topics of all those
        self._start_member = start_member
        self._members: dict[MemberKey, Member] = {}
        self._by_name: dict[str, Member] = {}

    def member(self, key: MemberKey) -> Member:
        """Return the member, which joins its group if it is new."""
        if key not in self._members or self._members[key].has_ended:
            self.forget_unused_members()
            if len(self._members) >= MAX_MEMBERS:
                raise LimitExceeded(f"a connection can have {MAX_MEMBERS:,} subscriptions. Use more clients.")
            member = self._members[key] = Member(key)
            self._by_name[member.name] = member
            self._start_member(member)
        return self._members[key]

    def holder_of(self, receipt_handle: str, native: NativeClient) -> Member:
        member = self._by_name.get(receipt_handle.partition(" ")[0])
        if member is None or member.key.native is not native:
            raise no_longer_held()
        return member

    def forget_unused_members(self) -> None:
        """A client does not say when it unsubscribes, or changes a filter."""
        unused_since = trio.current_time() - _IDLE_MEMBER_S
        for member in list(self._members.values()):
            if member.has_ended or (member.is_idle and member.used_at < unused_since):
                self._remove(member, died=False)

    def leave_groups(self, client_id: bytes) -> None:
        for member in list(self._members.values()):
            if member.key.client_id == client_id:
                self._remove(member, died=False)

    def close(self) -> None:
        for member in list(self._members.values()):
            self._remove(member, died=True)

    def _remove(self, member: Member, *, died: bool) -> None:
        member.leave(died=died)
        del self._members[member.key], self._by_name[member.name]


class Context(NamedTuple):
    """A call, whose it is, and what of the gateway its handler may use."""

    call: Call
    native: NativeClient
    client: ClientState
    creates_topics: bool
    producers: CheckedProducers[CheckRecipient]

    @property
    def client_id(self) -> bytes:
        return self.call.headers.get(b"x-mq-client-id", b"")
