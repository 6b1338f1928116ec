"""One RocketMQ client's connection."""

import ipaddress
import logging
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import trio

from mqcluster.gateway.rocketmq.client_quirks import would_misread
from mqcluster.gateway.rocketmq.codes import SENDS, RequestCode, ResponseCode, response_code_of
from mqcluster.gateway.rocketmq.frames import ONE_WAY, RESPONSE, Request, pack_frame, to_json
from mqcluster.protocol.errors import AccessDenied, Error, InvalidRequest
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.util.supervisor import Part, Supervisor

if TYPE_CHECKING:
    from mqcluster.gateway.rocketmq.heartbeats import ConsumerRegistration
    from mqcluster.gateway.rocketmq.native_client import NativeClient

logger = logging.getLogger("mqcluster.rocketmq")

MAX_OPEN_REQUESTS = 4096
MAX_OPEN_BYTES = 32 * MIB
_WARN_EVERY_S = 10.0
# Clients do not wait for an answer to these, although the Go client marks no request as one-way.
_UNAWAITED = frozenset((RequestCode.END_TRANSACTION, RequestCode.UNLOCK_BATCH_MQ))
# A client may hang up straight after sending one of these one-way. Any other request ends with its connection.
_OUTLIVE_THE_CONNECTION = (
    SENDS
    | _UNAWAITED
    | {RequestCode.SEND_REPLY_MESSAGE, RequestCode.SEND_REPLY_MESSAGE_V2, RequestCode.CONSUMER_SEND_MSG_BACK}
)

Handler = Callable[["ClientChannel", "NativeClient", Request], Awaitable[None]]


class ClientChannel:
    """What the gateway knows of one connection, and the ways to respond on it."""

    def __init__(
        self, connection: Connection, origin: str, reached_at: str, nursery: trio.Nursery, supervisor: Supervisor
    ) -> None:
        self.connection = connection
        self.origin = origin  # the client's address
        self.reached_at = reached_at  # the gateway's
        self.nursery = nursery  # it ends with the connection
        self.host = host_digits(reached_at)  # RocketMQ's store host, in hexadecimal
        self.hosts = host_digits(origin) + self.host  # its born host, and then that
        self.binary = False  # whether its last heartbeat had a binary header, and not JSON
        self.heard = True  # whether it has sent anything since the gateway's last review
        self.keys: set[tuple[str, bytes]] = set()  # each user and secret that it has signed with
        self.receipts: list[bytes] = []  # written together, once all of a batch's are here
        self.consumers: dict[str, ConsumerRegistration] = {}  # by group
        self.registration_lock = trio.Lock()
        self.on_close: dict[Hashable, Callable[[], None]] = {}
        self.until_closed = ExitStack()
        self._supervisor = supervisor
        self._open_requests = 0
        self._open_bytes = 0
        self._warned_at = -math.inf

    def respond(
        self, request: Request, fields: Mapping[str, object] = {}, body: bytes = b"", code: int = ResponseCode.SUCCESS
    ) -> None:
        if not request.flags & ONE_WAY:
            self.connection.write(pack_frame(code, request.opaque, RESPONSE, request.binary, fields, body))

    def respond_json(self, request: Request, document: object) -> None:
        self.respond(request, body=to_json(document).encode())

    def refuse(self, request: Request, code: int, why: str) -> None:
        if would_misread(request, code):
            self.warn(f"request {request.code} failed, and is left to time out, since it would misread an error: {why}")
            return
        if _is_unawaited(request):
            self.warn(f"one-way request {request.code} failed: {why}")
        if not request.flags & ONE_WAY:
            self.connection.write(pack_frame(code, request.opaque, RESPONSE, request.binary, {}, remark=why))

    def fail(self, request: Request, error: Error) -> None:
        self.refuse(request, response_code_of(error, request.code), str(error))
        # Clients often keep such a refusal from their program, which then just gets no messages.
        if isinstance(error, AccessDenied | InvalidRequest):
            self.warn(f"request {request.code} was refused: {error}")

    def fail_unexpectedly(self, request: Request, raised: BaseException) -> None:
        """End only this request."""
        self.fail(request, self._supervisor.absorb(Part.ROCKETMQ, "a RocketMQ client's request", raised))

    def send_oneway(self, code: int, fields: Mapping[str, object], body: bytes = b"") -> None:
        self.connection.write(pack_frame(code, 0, ONE_WAY, self.binary, fields, body))

    def warn(self, what: str) -> None:
        """Log a failure that the client's program will not be told of, but not too often."""
        if trio.current_time() > self._warned_at + _WARN_EVERY_S:
            self._warned_at = trio.current_time()
            logger.warning("RocketMQ client at %s: %s", self.origin, what)

    def spawn(self, handler: Handler, native: "NativeClient", request: Request, body_bytes: int = 0) -> None:
        """Answer in a task of its own."""
        if self._open_requests >= MAX_OPEN_REQUESTS or self._open_bytes >= MAX_OPEN_BYTES:
            limit = f"{MAX_OPEN_REQUESTS:,} requests or {MAX_OPEN_BYTES // MIB} MiB"
            self.refuse(
                request,
                ResponseCode.SYSTEM_BUSY,
                f"this connection has {limit} open, which is the limit. Use more clients.",
            )
        else:
            size_bytes = request.header_bytes + max(len(request.body), body_bytes)  # it may have been expanded
            self._open_requests += 1
            self._open_bytes += size_bytes
            nursery = (
                native.nursery if _is_unawaited(request) and request.code in _OUTLIVE_THE_CONNECTION else self.nursery
            )
            nursery.start_soon(self._handle, handler, native, request, size_bytes)

    async def _handle(self, handler: Handler, native: "NativeClient", request: Request, size_bytes: int) -> None:
        try:
            await self.connection.wait_for_room()
            async with (
                native.pull_slots
                if request.code in (RequestCode.PULL_MESSAGE, RequestCode.LITE_PULL_MESSAGE)
                else nullcontext()
            ):
                await handler(self, native, request)
        except Error as error:
            self.fail(request, error)
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            self.fail_unexpectedly(request, raised)
        finally:
            self._open_requests -= 1
            self._open_bytes -= size_bytes


def _is_unawaited(request: Request) -> bool:
    return bool(request.flags & ONE_WAY) or request.code in _UNAWAITED


def host_digits(address: str) -> str:
    """Return an address as RocketMQ's ids have it. Only IPv4 fits."""
    host, port = split_address(address)
    parsed = ipaddress.ip_address(host)
    return f"{int(parsed) if parsed.version == 4 else 0:08X}{port:08X}"
