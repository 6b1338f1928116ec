"""Which function answers each of the protocol's calls."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mqcluster.gateway.rocketmq_grpc import receives, routes, sends
from mqcluster.gateway.rocketmq_grpc.client_state import Context
from mqcluster.gateway.rocketmq_grpc.codes import OK, NotImplementedHere
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, parse, shapes
from mqcluster.gateway.rocketmq_grpc.telemetry import telemetry
from mqcluster.protocol.limits import KIB, MAX_BODY_BYTES

MAX_REQUEST_BYTES = 512 * KIB  # besides a send's body


class Method(NamedTuple):
    """How one kind of call is answered."""

    answer: Callable[[Context], Awaitable[None]]
    max_request_bytes: int = MAX_REQUEST_BYTES
    is_send: bool = False


def _unary(shape: Any, handler: Callable[[Context, Shape], Awaitable[Shape]]) -> Callable[[Context], Awaitable[None]]:
    """Make the answer to a call that has one request and one response."""

    async def answer(context: Context) -> None:
        response = await handler(context, parse(shape, await context.call.receive()))
        await context.call.finish(response.SerializeToString())

    return answer


async def _heartbeat(context: Context, request: Shape) -> Shape:
    return shapes.StatusResponse(status=OK)


async def _not_implemented(context: Context) -> None:
    raise NotImplementedHere("this call is not supported. Use a SimpleConsumer or a PushConsumer, on ordinary topics.")


_METHODS = {
    b"Telemetry": Method(telemetry),
    b"Heartbeat": Method(_unary(shapes.UnreadRequest, _heartbeat)),
    b"QueryRoute": Method(_unary(shapes.QueryRouteRequest, routes.query_route)),
    # Producers
    b"SendMessage": Method(
        _unary(shapes.SendMessageRequest, sends.send_message), MAX_BODY_BYTES + MAX_REQUEST_BYTES, is_send=True
    ),
    b"RecallMessage": Method(_unary(shapes.RecallMessageRequest, sends.recall_message)),
    b"EndTransaction": Method(_unary(shapes.EndTransactionRequest, sends.end_transaction)),
    # Consumers
    b"QueryAssignment": Method(_unary(shapes.QueryAssignmentRequest, routes.query_assignment)),
    b"ReceiveMessage": Method(receives.receive_message),
    b"AckMessage": Method(_unary(shapes.AckMessageRequest, receives.ack_message)),
    b"ChangeInvisibleDuration": Method(
        _unary(shapes.ChangeInvisibleDurationRequest, receives.change_invisible_duration)
    ),
    b"ForwardMessageToDeadLetterQueue": Method(
        _unary(shapes.ForwardToDeadLetterQueueRequest, receives.forward_to_dead_letter_queue)
    ),
    b"NotifyClientTermination": Method(_unary(shapes.UnreadRequest, receives.notify_client_termination)),
}
_UNKNOWN = Method(_not_implemented)


def method_at(path: bytes) -> Method:
    return _METHODS.get(path.removeprefix(b"/apache.rocketmq.v2.MessagingService/"), _UNKNOWN)
