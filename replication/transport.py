"""The Raft links of one broker: one that it dials to each member, and those that members dial to it."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import trio

from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import AccessDenied, Conflict, ConnectionLost, ProtocolError, Refused
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import Caller, connect_to
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.replication.raft.membership import Configuration, Member
from mqcluster.replication.raft.messages import (
    Append,
    PeerMessage,
    Piece,
    PieceReceived,
    ShipmentMessage,
    WholeMessage,
    pack_message,
    unpack_message,
)
from mqcluster.replication.shipping.assembler import Assembler

logger = logging.getLogger("mqcluster.replication")

_FIRST_RETRY_S = 0.02
_LONGEST_RETRY_S = 0.25
# So much of a long frame counts as a heartbeat. A link that only trickles must not keep its leader in office.
_PROGRESS_BYTES = 16 * KIB
_REFUSAL = 0  # how the frame starts in which a server says why it closes a connection


class Listener(Protocol):
    """What the transport reports to, and the one thing that it asks."""

    def least_feature_level(self) -> int: ...
    def link_opened(self, peer: str) -> None: ...
    def link_closed(self, peer: str) -> None: ...
    def member_replaced(self, peer: str) -> None: ...
    def caller_left(self, peer: str) -> None: ...
    def still_receiving(self, peer: str) -> None: ...
    def received(self, peer: str, message: WholeMessage, blob: Buffer) -> None: ...


@dataclass
class _Arrivals:
    """What a link's count of arrived bytes was when it was last looked at."""

    checked_bytes: int = 0  # by `close_silent`
    silent_checks: int = 0  # how many of those in a row found it unchanged
    reported_bytes: int = 0  # by `report_long_frames`


class Transport:
    """Keeps a link open to each member, and carries the messages of `raft.messages` over the links."""

    def __init__(self, me: Caller, credentials: Credentials, listener: Listener, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._me = me
        self._credentials = credentials
        self._listener = listener
        self.feature_levels: dict[str, int] = {}  # of each member, when it was last reached
        self._dialled: dict[str, Connection] = {}
        self._accepted: dict[str, Connection] = {}
        self._diallers: dict[str, trio.CancelScope] = {}
        self._pauses: dict[str, trio.CancelScope] = {}  # between two attempts to dial
        self._arrivals: dict[Connection, _Arrivals] = {}

    def request(self, peer: str, message: PeerMessage, blob: Buffer = b"") -> None:
        if (connection := self._dialled.get(peer)) is not None:
            connection.send(pack_message(message), blob)

    def reply(self, peer: str, message: PeerMessage) -> None:
        if (connection := self._accepted.get(peer)) is not None:
            connection.send(pack_message(message))

    def follow_configuration(self, configuration: Configuration, nursery: trio.Nursery) -> None:
        """Start to dial the members that are new, and stop dialling those that have left."""
        wanted = {member.id: member for member in configuration.members if member.id != self._me.member_id}
        for peer in self._diallers.keys() - wanted.keys():
            self._diallers.pop(peer).cancel()
            self._pauses.pop(peer, None)
            self.feature_levels.pop(peer, None)
        for peer in wanted.keys() - self._diallers.keys():
            self._diallers[peer] = trio.CancelScope()
            nursery.start_soon(self._keep_dialling, wanted[peer], self._diallers[peer])

    def close_silent(self, interval_s: float, silent_s: float) -> None:
        """Close the links on which nothing has arrived for `silent_s`. Call it every `interval_s`.

        It counts calls and not seconds, so that a process which was paused does not close all its links.
        """
        for connection, arrivals in self._arrivals.items():
            arrived_bytes = connection.arrived_bytes()
            arrivals.silent_checks = arrivals.silent_checks + 1 if arrived_bytes == arrivals.checked_bytes else 0
            arrivals.checked_bytes = arrived_bytes
            if arrivals.silent_checks * interval_s >= silent_s:
                connection.close(f"nothing came for {silent_s:g} s")

    def report_long_frames(self) -> None:
        """Tell the listener of each member whose frame is coming, but is not whole yet. Call it at each heartbeat."""
        for peer, connection in self._accepted.items():
            if connection.decoder.inside_frame and (arrivals := self._arrivals.get(connection)) is not None:
                arrived_bytes = connection.arrived_bytes()
                if arrived_bytes - arrivals.reported_bytes >= _PROGRESS_BYTES:
                    arrivals.reported_bytes = arrived_bytes
                    self._listener.still_receiving(peer)

    async def serve(self, caller: Caller, connection: Connection) -> None:
        """Read from a link that a member has dialled, until it closes."""
        if caller.group_id != self._me.group_id:
            raise AccessDenied("that broker belongs to another group")
        peer = caller.member_id
        self._note_feature_level(peer, connection)
        if peer in self._accepted:
            self._accepted[peer].close("the member dialled again")
        self._accepted[peer] = connection
        if peer in self._pauses:  # it is back, so there is no need to wait
            self._pauses[peer].cancel()
        try:
            await self._read(peer, connection)
        except ConnectionLost:
            if self._accepted.get(peer) is connection:
                self._listener.caller_left(peer)
        finally:
            if self._accepted.get(peer) is connection:
                del self._accepted[peer]

    def _note_feature_level(self, peer: str, connection: Connection) -> None:
        self.feature_levels[peer] = connection.feature_level
        if connection.feature_level < self._listener.least_feature_level():
            raise Conflict("it runs a version of mqcluster that lacks features which the group uses. Upgrade it.")

    async def _read(self, peer: str, connection: Connection) -> None:
        self._arrivals[connection] = _Arrivals()
        try:
            await connection.handle_frames(partial(self._take_frames, peer, connection, Assembler()), in_own_task=True)
        finally:
            del self._arrivals[connection]

    def _take_frames(self, peer: str, connection: Connection, assembler: Assembler) -> bool:
        while (frame := connection.next_frame()) is not None:
            head, blob = frame
            message = unpack_message(head)
            if isinstance(message, ShipmentMessage):
                assembler.take(message, blob)
                if isinstance(message, Piece):
                    connection.send(pack_message(PieceReceived()))
            elif message is not None:
                if assembler.splices and isinstance(message, Append):
                    blob = assembler.whole_records(blob)
                self._listener.received(peer, message, blob)
            elif head and head[0] == _REFUSAL:
                raise ConnectionLost("it refused the link")
            else:
                logger.debug("skipped a message of an unknown kind from member %s", peer)
        return True

    async def _keep_dialling(self, member: Member, scope: trio.CancelScope) -> None:
        retry_s = _FIRST_RETRY_S
        reported: set[type] = set()  # the kinds of error since it was last reached
        with scope:
            while True:
                try:
                    async with connect_to(member.address, self._credentials, self._me) as (connection, introduction):
                        if introduction.group_id not in ("", self._me.group_id):
                            raise ConnectionLost("a broker of another group answers there")
                        if introduction.member_id != member.id:
                            self._listener.member_replaced(member.id)
                            raise ConnectionLost("it has lost its data, and must be admitted again")
                        self._note_feature_level(member.id, connection)
                        if not introduction.applied_index:
                            raise ConnectionLost("it is still starting")
                        if reported:
                            logger.info("reached %s", member.address)
                        retry_s = _FIRST_RETRY_S
                        reported = set()
                        await self._use(member.id, connection)
                except (ConnectionLost, ProtocolError, Refused) as error:
                    if type(error) not in reported and retry_s == _LONGEST_RETRY_S:
                        logger.warning("cannot reach %s: %s", member.address, error)
                        reported.add(type(error))
                except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
                    self._supervisor.absorb(Part.CONNECTION, "a link to another broker", raised)
                with trio.move_on_after(retry_s) as self._pauses[member.id]:
                    await trio.sleep_forever()
                retry_s = min(retry_s * 2, _LONGEST_RETRY_S)

    async def _use(self, peer: str, connection: Connection) -> None:
        self._dialled[peer] = connection
        try:
            self._listener.link_opened(peer)
            await self._read(peer, connection)
        finally:
            if self._dialled.get(peer) is connection:
                del self._dialled[peer]
                self._listener.link_closed(peer)
