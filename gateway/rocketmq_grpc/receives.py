"""A consumer's calls: receiving messages, and saying what became of each."""

import re

import trio

from mqcluster.client.message import Message
from mqcluster.cluster.server.time_slices import SLICE_S
from mqcluster.gateway.rocketmq.selectors import to_filter
from mqcluster.gateway.rocketmq_grpc.client_state import Context
from mqcluster.gateway.rocketmq_grpc.codes import OK, Code, status_of
from mqcluster.gateway.rocketmq_grpc.member import MAX_HELD, Member, MemberKey
from mqcluster.gateway.rocketmq_grpc.messages import to_shape
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, from_ms, name_of, parse, shapes, to_ms
from mqcluster.gateway.rocketmq_grpc.telemetry import LONG_POLL_S
from mqcluster.protocol.errors import Conflict, InvalidRequest
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.util.clock import current_clock

MAX_BATCH_SIZE = 1024
MAX_INVISIBLE_S = 12 * 3600
PUSHED_INVISIBLE_S = 3 * 3600

_SQL = 2  # a filter's type
_LONGEST_POLL_S = 60
_ANSWER_MARGIN_S = 0.2
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NOTHING_CAME = shapes.Status(code=Code.MESSAGE_NOT_FOUND, message="no new message")


async def receive_message(context: Context) -> None:
    request = parse(shapes.ReceiveMessageRequest, await context.call.receive())
    if not 0 < request.batch_size <= MAX_BATCH_SIZE:
        raise InvalidRequest(f"a consumer can ask for 1 to {MAX_BATCH_SIZE:,} messages at a time.")
    invisible_s = PUSHED_INVISIBLE_S if request.auto_renew else _invisible_s(request.invisible_duration)
    member = _member(context, request)
    received = await member.receive(
        request.batch_size,
        _wait_s(context, request),
        invisible_s,
        is_pushed=request.auto_renew,
        attempt_id=request.attempt_id,
    )
    try:
        await context.call.finish(*await _responses(received, request.message_queue.topic))
    finally:
        if context.call.scope.cancel_called:
            member.give_back(received)


async def _responses(received: dict[str, Message], topic: Shape) -> list[bytes]:
    """A message with thousands of properties takes milliseconds, so the broker's other tasks run in between."""
    clock = current_clock()
    responses = [shapes.ReceiveMessageResponse(status=OK if received else _NOTHING_CAME).SerializeToString()]
    yield_at = clock.monotonic() + SLICE_S
    for handle, message in received.items():
        responses.append(shapes.ReceiveMessageResponse(message=to_shape(message, topic, handle)).SerializeToString())
        if clock.monotonic() > yield_at:
            await trio.lowlevel.checkpoint()
            yield_at = clock.monotonic() + SLICE_S
    # Python's push consumer drops the messages of an answer that lacks this.
    responses.append(shapes.ReceiveMessageResponse(delivery_timestamp=from_ms(clock.wall_ms())).SerializeToString())
    return responses


def _member(context: Context, request: Shape) -> Member:
    group, topic, selector = name_of(request.group), name_of(request.message_queue.topic), request.filter_expression
    check_name("group", group)
    check_name("topic", topic)
    filter_ = to_filter("SQL92" if selector.type == _SQL else "TAG", selector.expression)
    return context.client.member(MemberKey(context.client_id, context.native, group, topic, filter_))


def _invisible_s(duration: Shape) -> float:
    if not 0 <= (seconds := to_ms(duration) / 1000) <= MAX_INVISIBLE_S:
        raise InvalidRequest(f"an invisible time can be up to {MAX_INVISIBLE_S // 3600} hours.")
    return seconds


def _wait_s(context: Context, request: Shape) -> float:
    """The answer must reach the client before the call's own deadline."""
    asked_s = to_ms(request.long_polling_timeout) / 1000 if request.HasField("long_polling_timeout") else LONG_POLL_S
    if timeout := _TIMEOUT.fullmatch(context.call.headers.get(b"grpc-timeout", b"")):
        asked_s = min(asked_s, int(timeout[1]) * _UNITS_S[timeout[2]] - _ANSWER_MARGIN_S)
    return min(max(asked_s, 0), _LONGEST_POLL_S)


async def ack_message(context: Context, request: Shape) -> Shape:
    """It answers once the acknowledgements are committed. The status is that of the first that failed."""
    if not 0 < len(request.entries) <= MAX_HELD:
        raise InvalidRequest(f"a request must have 1 to {MAX_HELD:,} acknowledgements.")
    response = shapes.AckMessageResponse(status=OK)
    members = set()
    for entry in request.entries:
        status = OK
        try:
            member = context.client.holder_of(entry.receipt_handle, context.native)
            member.take(entry.receipt_handle).ack()
            members.add(member)
        except Conflict as error:
            status = status_of(error)
            if response.status == OK:
                response.status.CopyFrom(status)
        response.entries.add(message_id=entry.message_id, receipt_handle=entry.receipt_handle, status=status)
    for member in members:
        await member.commit()
    return response


async def change_invisible_duration(context: Context, request: Shape) -> Shape:
    """A simple consumer asks for more time, or less. From a push consumer, it means that the listener failed."""
    handle = request.receipt_handle
    member = context.client.holder_of(handle, context.native)
    if member.held(handle).is_pushed:
        member.take(handle).retry("the listener failed")
        await member.commit()
    else:
        member.hide(handle, _invisible_s(request.invisible_duration))
    return shapes.ChangeInvisibleDurationResponse(status=OK, receipt_handle=handle)


async def forward_to_dead_letter_queue(context: Context, request: Shape) -> Shape:
    member = context.client.holder_of(request.receipt_handle, context.native)
    member.take(request.receipt_handle).reject("the consumer gave it up")
    await member.commit()
    return shapes.StatusResponse(status=OK)


async def notify_client_termination(context: Context, request: Shape) -> Shape:
    context.client.leave_groups(context.client_id)
    return shapes.StatusResponse(status=OK)
