"""One caller's connection to a broker: reading requests, holding back a fast sender, and replying."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any, Protocol

import trio

from mqcluster.cluster.auth.acl import answer_request, check_request, visible_status
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.server.listener import AuthenticatedConnection
from mqcluster.cluster.state.commands import Barrier
from mqcluster.cluster.wiring import Service
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import (
    AccessDenied,
    Deposed,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotLeader,
    ProtocolError,
    Refused,
    Unavailable,
    pack_error,
)
from mqcluster.protocol.limits import check_link_lifetime, check_name
from mqcluster.protocol.net.heartbeats import send_heartbeat_if_due
from mqcluster.protocol.reports import GroupStatus, ScrubReport
from mqcluster.protocol.requests import Op, View, read_request
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.util.tasks import background

MAX_OPEN_REQUESTS = 4096


class Host(Protocol):
    """The broker. It has no service while it is being founded or seeded."""

    address: str
    service: Service | None
    gateway: GatewayInfo | None
    make_dashboard_link: Callable[[User, float], str] | None

    @property
    def repairs(self) -> int: ...
    def view(self) -> View: ...
    def status(self) -> GroupStatus: ...
    async def wait_for_change(self) -> None: ...
    async def wait_until_voting(self) -> Service: ...


class Session:
    def __init__(self, host: Host, visitor: AuthenticatedConnection) -> None:
        self._host, self._visitor, self._connection = host, visitor, visitor.connection
        self._open: dict[int, trio.CancelScope] = {}
        self._line = ConnectionContext(visitor)
        self._handlers: dict[int, Callable[..., Awaitable[None]]] = {
            Op.WATCH: self._watch,
            Op.STATUS: self._status,
            Op.DASHBOARD_LINK: self._dashboard_link,
            Op.GATEWAY: self._gateway,
            Op.SCRUB: self._scrub,
            Op.ADMIT: self._admit,
            Op.READ_STATE: self._read_state,
            Op.READ_LOG: self._read_log,
            Op.BACKUP: self._backup,
        }

    async def serve(self) -> None:
        connection, host = self._connection, self._host
        with closing(self._line):
            async with background() as nursery:
                while True:
                    frame = await connection.receive()
                    await self._yield_to_heartbeats()
                    op = self._dispatch(*frame, nursery)
                    del frame  # or every idle connection would keep its last payload
                    if connection.congested:
                        await connection.wait_for_room()
                    # Only senders are held back. The rest add little to the log, and their number is bounded.
                    while op == Op.SEND and host.service is not None and host.service.node.proposer.congested:
                        await host.service.node.progressed.wait()

    async def _yield_to_heartbeats(self) -> None:
        if (service := self._host.service) is not None:
            await service.node.yield_to_heartbeats()

    def _dispatch(self, head: tuple[Any, ...], blob: memoryview, nursery: trio.Nursery) -> int:
        request_id, op, arguments = read_request(head)
        try:
            if op == Op.SEND:
                self._check(op, arguments)
                service = self._leader()
                service.sends.send(blob, partial(self._reply, request_id), *arguments)
                service.attendance.add_producer(self._line)
            elif op == Op.PULSE:
                self._line.pulsed_at = monotonic()
                send_heartbeat_if_due(self._connection)
            elif op == Op.ABANDON:
                self._open.get(arguments[0], trio.CancelScope()).cancel()
            elif request_id in self._open:
                raise ProtocolError(f"request id {request_id} is already in use")
            elif len(self._open) >= MAX_OPEN_REQUESTS:
                raise LimitExceeded(
                    f"this connection has {MAX_OPEN_REQUESTS:,} requests open, which is the limit. "
                    "Spread the work over more clients."
                )
            else:
                self._open[request_id] = trio.CancelScope()
                nursery.start_soon(self._handle, request_id, op, arguments, blob)
        except Refused as refusal:
            self._reply(request_id, refusal)
        return op

    async def _handle(self, request_id: int, op: int, arguments: tuple[Any, ...], blob: memoryview) -> None:
        try:
            with self._open[request_id]:
                await self._yield_to_heartbeats()
                if op in self._handlers:
                    self._check(op, arguments)
                    await self._handlers[op](request_id, *arguments)
                else:
                    await self._connection.wait_for_room()
                    result = await self._answer(op, arguments, blob)
                    self._reply(request_id, *result) if type(result) is WithBlob else self._reply(request_id, result)
        except (Refused, Deposed, ProtocolError) as error:
            self._reply(request_id, error)
        finally:
            del self._open[request_id]

    def _check(self, op: int, arguments: tuple[Any, ...]) -> None:
        check_request(self._visitor.user, op, arguments, self._leader)

    async def _answer(self, op: int, arguments: tuple[Any, ...], blob: memoryview) -> Any:
        self._check(op, arguments)
        ask = partial(self._ask_leader, op, blob)
        result = await answer_request(self._visitor.user, op, arguments, ask, self._leader)
        if type(result) is WithBlob:
            # During a long poll the right may have been taken away, or an id may have come to mean a topic.
            self._check(op, arguments)
        return result

    def _ask_leader(self, op: int, blob: memoryview, arguments: tuple[Any, ...]) -> Awaitable[Any]:
        service = self._leader()
        if op in service.blob_requests:
            return service.blob_requests[op](blob, *arguments)
        if op in service.line_requests:
            return service.line_requests[op](self._line, *arguments)
        if op not in service.leader_requests:
            raise InvalidRequest(f"{self._host.address} is a broker, and this request is for a name server.")
        return service.leader_requests[op](*arguments)

    def _reply(self, request_id: int, result: Any, blob: Buffer = b"") -> None:
        if isinstance(result, Error):
            self._connection.send((request_id, pack_error(result), None))
        else:
            self._connection.send((request_id, None, result), blob)

    def _leader(self) -> Service:
        service = self._host.service
        if service is None or not service.node.leading:
            raise NotLeader("this broker does not lead")
        return service

    def _member_of(self, group_id: str) -> Service:
        service = self._host.service
        if service is None:
            raise Unavailable("this broker has no data yet")
        if service.node.log.identity.group_id != group_id:
            raise AccessDenied("this broker belongs to another group")
        return service

    async def _watch(self, request_id: int, client_name: str) -> None:
        check_name("client", client_name)
        self._line.client_name, told = client_name, None
        with self._visitor.latest.present(self._visitor, client_name):
            while True:
                if (view := self._host.view()) != told:
                    self._reply(0, told := view)
                await self._host.wait_for_change()
                await self._yield_to_heartbeats()

    async def _status(self, request_id: int) -> None:
        self._reply(request_id, visible_status(self._visitor.user, self._host.status()))

    async def _dashboard_link(self, request_id: int, lifetime_s: float) -> None:
        check_link_lifetime(lifetime_s)
        make_link = self._host.make_dashboard_link
        self._reply(request_id, make_link and make_link(self._visitor.user, lifetime_s))

    async def _gateway(self, request_id: int) -> None:
        self._reply(request_id, self._host.gateway)

    async def _scrub(self, request_id: int) -> None:
        service = await self._host.wait_until_voting()
        checked_bytes = await service.node.repairer.scrub()
        await service.index.scrub()
        self._reply(request_id, ScrubReport(self._host.address, checked_bytes, self._host.repairs))

    async def _admit(self, request_id: int, group_id: str, member_id: str, address: str) -> None:
        self._member_of(group_id)
        await self._leader().admin.admit(member_id, address, self._connection.feature_level)
        self._reply(request_id, None)

    async def _read_state(self, request_id: int, group_id: str, has_from: int, has_until: int) -> None:
        sender = self._member_of(group_id).node.snapshot_sender
        await sender.send_all(self._connection, partial(self._reply, request_id), has_from, has_until)

    async def _read_log(self, request_id: int, group_id: str, address: int, until: int) -> None:
        sender = self._member_of(group_id).node.snapshot_sender
        await sender.send_log(self._connection, partial(self._reply, request_id), address, until)

    async def _backup(self, request_id: int) -> None:
        node = self._leader().node
        # An entry that commits proves that no other leader has acknowledged anything newer.
        await node.execute(Barrier())
        await node.checkpointer.catch_up()
        await node.snapshot_sender.send_all(self._connection, partial(self._reply, request_id))
