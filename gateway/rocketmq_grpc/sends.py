"""Sends, recalls, and the decisions of transactions."""

from mqcluster.gateway.rocketmq.native_client import TIMEOUT_S, deadline
from mqcluster.gateway.rocketmq_grpc.client_state import Context
from mqcluster.gateway.rocketmq_grpc.codes import OK, MessageType
from mqcluster.gateway.rocketmq_grpc.messages import send_arguments
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, shapes
from mqcluster.gateway.rocketmq_grpc.telemetry import take_checks
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.transactions import COMMITTED, ROLL_BACK_IF_ENDED, ROLLED_BACK

MAX_MESSAGES = 1024

_DECISIONS = {1: COMMITTED, 2: ROLLED_BACK}  # by resolution. With any other, the producer does not know yet
_FROM_CHECKER = 2  # a decision's source


async def send_message(context: Context, request: Shape) -> Shape:
    """If one of several messages fails, those before it are stored. A repeat of the request stores only the rest."""
    if not 0 < len(request.messages) <= MAX_MESSAGES:
        raise InvalidRequest(f"a request must have 1 to {MAX_MESSAGES:,} messages.")
    entries = [await _store(context, message) for message in request.messages]
    return shapes.SendMessageResponse(status=OK, entries=entries)


async def _store(context: Context, message: Shape) -> Shape:
    client = context.native.client
    arguments = send_arguments(message, context.client.hosts)
    message_id = message.system_properties.message_id
    entry = shapes.SendResultEntry(status=OK, message_id=message_id)
    if message.system_properties.message_type == MessageType.TRANSACTION:
        # These producers have no group. Any producer of the topic answers its checks.
        take_checks(context, message.topic)  # first, since a send that it refuses must store nothing
        async with client.transaction(**arguments, producer_group=arguments["topic"]) as transaction:
            transaction.defer()
        entry.transaction_id = transaction.id
    else:
        receipt = await client.send(**arguments, dedup_key=message_id)  # a client's retry has the same id
        entry.offset = receipt.offset or 0
        if receipt.due_at is not None:
            entry.recall_handle = f"{receipt.id} {message_id}"
    return entry


async def recall_message(context: Context, request: Shape) -> Shape:
    native_id, _, message_id = request.recall_handle.partition(" ")
    await context.native.client.cancel(native_id)
    return shapes.RecallMessageResponse(status=OK, message_id=message_id)


async def end_transaction(context: Context, request: Shape) -> Shape:
    native, transaction_id = context.native, request.transaction_id
    if (decision := _DECISIONS.get(request.resolution)) is not None:
        decider = native.deciders.of((await native.cluster.group_of(transaction_id, deadline())).name)
        if decision == ROLLED_BACK and request.source == _FROM_CHECKER:  # the local work may still be running
            await decider.submit(transaction_id, ROLL_BACK_IF_ENDED, 0, TIMEOUT_S)
        else:
            await decider.decide(transaction_id, decision, TIMEOUT_S)
    return shapes.StatusResponse(status=OK)
