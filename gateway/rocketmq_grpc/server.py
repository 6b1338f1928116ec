"""The gRPC port: it takes connections, finds out whose each call is, and hands it to its handler."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

import trio

from mqcluster.cluster.broker import Broker
from mqcluster.cluster.server.accept import UnauthenticatedConnections, accept_forever, bound_address, listen
from mqcluster.cluster.server.listener import REVIEW_INTERVAL_S, max_clients
from mqcluster.gateway.rocketmq.acceptor import open_plain_or_tls
from mqcluster.gateway.rocketmq.acl import Signer
from mqcluster.gateway.rocketmq.channel import host_digits
from mqcluster.gateway.rocketmq.checked_producers import CheckedProducers
from mqcluster.gateway.rocketmq.port import FIRST_REQUEST_S, SILENCE_S, Port
from mqcluster.gateway.rocketmq_grpc.client_state import ClientState, Context
from mqcluster.gateway.rocketmq_grpc.codes import TooManyRequests, status_of
from mqcluster.gateway.rocketmq_grpc.handlers import Method, method_at
from mqcluster.gateway.rocketmq_grpc.http2 import Call, Chunks, Http2Session
from mqcluster.gateway.rocketmq_grpc.member import Member
from mqcluster.gateway.rocketmq_grpc.shapes import shapes
from mqcluster.gateway.rocketmq_grpc.signatures import identify
from mqcluster.gateway.rocketmq_grpc.telemetry import send_check
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, Error, InvalidRequest, ProtocolError, Refused
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.util.supervisor import Part
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.rocketmq")

_JOINING_AT_ONCE = 16


class GrpcGateway:
    """Serves RocketMQ 5's clients on one of a broker's ports."""

    def __init__(self, broker: Broker, port: Port, creates_topics: bool, nursery: trio.Nursery) -> None:
        self.broker = broker
        self.port = port
        self.creates_topics = creates_topics
        self.producers = CheckedProducers(send_check)
        self._nursery = nursery
        self._unauthenticated = UnauthenticatedConnections()
        self._clients: set[_ClientConnection] = set()
        self._joining = trio.CapacityLimiter(_JOINING_AT_ONCE)

    async def run(self, sock: socket.socket) -> None:
        self._nursery.start_soon(accept_forever, sock, self._serve_one, max_clients() // 2, self._unauthenticated)
        while True:
            await trio.sleep(REVIEW_INTERVAL_S)
            self.port.review()
            for client in self._clients:
                client.review()

    def start_member(self, member: Member) -> None:
        """It outlives its connection by the time that it takes to leave."""
        self._nursery.start_soon(self._run_member, member)

    async def _run_member(self, member: Member) -> None:
        try:
            await member.run(self._joining)
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            self.broker.supervisor.absorb(Part.ROCKETMQ, "a RocketMQ consumer's membership", raised)

    async def _serve_one(self, sock: socket.socket, origin: str) -> None:
        client = None
        try:
            async with background() as nursery:
                with self._unauthenticated.waiting(origin), trio.move_on_after(FIRST_REQUEST_S):
                    hosts = bytes.fromhex(host_digits(origin) + host_digits(bound_address(sock)))
                    connection = await open_plain_or_tls(sock, self.broker.access.tls_context(for_grpc=True))
                    client = _ClientConnection(self, connection, origin, hosts, nursery)
                    self._clients.add(client)
                    await client.authenticated.wait()
                if client is not None and client.authenticated.is_set():
                    await trio.sleep_forever()
        except (ConnectionLost, ProtocolError) as error:
            if isinstance(error, ProtocolError) or (client is not None and client.connection.abnormal):
                self.port.warn(origin, error)
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            self.broker.supervisor.absorb(Part.ROCKETMQ, "a RocketMQ client's connection", raised)
        finally:
            if client is None:
                sock.close()
            else:
                self._clients.discard(client)
                client.close()


class _ClientConnection:
    """One client's connection, and the tasks that answer its calls."""

    def __init__(
        self, gateway: GrpcGateway, connection: Connection, origin: str, hosts: bytes, nursery: trio.Nursery
    ) -> None:
        connection.decoder = Chunks()  # type: ignore[assignment]
        self.connection = connection
        self.authenticated = trio.Event()
        self._gateway = gateway
        self._port = gateway.port
        self._origin = origin
        self._nursery = nursery
        self._state = ClientState(hosts, gateway.start_member)
        self._session = Http2Session(connection, self._start)
        self._keys: set[tuple[str, bytes]] = set()
        self._counted = ExitStack()
        nursery.start_soon(connection.drain_backlog)
        nursery.start_soon(self._session.run, nursery)

    def review(self) -> None:
        self._state.forget_unused_members()
        if not self._port.are_valid(self._keys):
            self.connection.close("its user, or the secret that it used, was removed")
        elif trio.current_time() > self._session.heard_at + SILENCE_S:
            self.connection.close(f"it sent nothing for {SILENCE_S:g} s")

    def close(self) -> None:
        self.connection.close("the connection was closed")
        self._state.close()
        self._counted.close()

    def _start(self, call: Call) -> None:
        """Its headers show whose it is, so nothing of a stranger's request is kept."""
        method = method_at(call.headers.get(b":path", b""))
        try:
            signer = self._admit(call)
        except Refused as refusal:
            call.refuse(InvalidRequest())
            self._nursery.start_soon(self._answer, call, method, refusal)
        else:
            call.max_message_bytes = method.max_request_bytes
            call.is_send = method.is_send
            self._nursery.start_soon(self._answer, call, method, signer)

    def _admit(self, call: Call) -> Signer:
        self._port.check_encrypted(self.connection)
        signer = identify(call.headers, self._gateway.broker.access, anonymous=self._port.anonymous)
        self._port.add_key(self._keys, signer, self._counted)
        self._session.is_stranger = False
        self.authenticated.set()
        return signer

    async def _answer(self, call: Call, method: Method, admitted: Signer | Refused) -> None:
        try:
            with call.scope:
                error = admitted if isinstance(admitted, Refused) else await self._run(call, method, admitted)
                if error is not None:
                    if isinstance(error, AccessDenied | InvalidRequest):  # clients often keep it from their programs
                        self._port.warn(self._origin, error)
                    await call.finish(shapes.StatusResponse(status=status_of(error)).SerializeToString())
        finally:
            self._session.close(call)

    async def _run(self, call: Call, method: Method, signer: Signer) -> Error | None:
        """Return why the call failed, if it did."""
        gateway = self._gateway
        try:
            native = self._port.native_client(signer.user)
            await method.answer(Context(call, native, self._state, gateway.creates_topics, gateway.producers))
        except TooManyRequests as refusal:
            quota = signer.user.quota
            if not method.is_send or quota is None or quota.send_rate is None:
                return refusal
            return TooManyRequests(
                f"{refusal} Its sends wait for the send rate of user {signer.user.name!r}, "
                f"which is {quota.send_rate:,} bytes a second."
            )
        except Error as error:
            return error
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            return gateway.broker.supervisor.absorb(Part.ROCKETMQ, "a RocketMQ client's request", raised)
        return None


@asynccontextmanager
async def open_grpc_gateway(
    broker: Broker, address: str, *, anonymous: bool, creates_topics: bool
) -> AsyncIterator[None]:
    """Take RocketMQ 5's protocol for the length of the block."""
    broker.access.check_listen(address)
    with closing(listen(address, "--rocketmq-grpc")) as sock:
        logger.info("taking RocketMQ's gRPC protocol on %s", bound_address(sock))

        async def serve() -> None:
            async with background() as tasks:
                with closing(Port(broker, address, anonymous, tasks)) as port:
                    await GrpcGateway(broker, port, creates_topics, tasks).run(sock)

        async with background() as nursery:
            nursery.start_soon(broker.supervisor.keep_running, Part.ROCKETMQ, "the RocketMQ gRPC gateway", serve)
            yield
