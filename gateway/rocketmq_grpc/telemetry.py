"""The stream on which a client asks for its settings, and a producer gets the back-check's questions."""

import trio

from mqcluster.client.message import Message
from mqcluster.client.producer.transactions import Decision
from mqcluster.gateway.rocketmq.checked_producers import MAX_PRODUCER_GROUPS, CheckedProducers
from mqcluster.gateway.rocketmq.native_client import TIMEOUT_S, NativeClient
from mqcluster.gateway.rocketmq_grpc.client_state import CheckRecipient, ClientState, Context, Telemetry
from mqcluster.gateway.rocketmq_grpc.codes import OK
from mqcluster.gateway.rocketmq_grpc.messages import to_shape
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, from_ms, name_of, parse, shapes
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import MAX_BODY_BYTES, check_name

LONG_POLL_S = 20
_RECEIVE_BATCH_SIZE = 32
# Repeating a send is safe, since the gateway stores each message's id once.
_SEND_RETRIES = shapes.RetryPolicy(
    max_attempts=8,
    exponential_backoff=shapes.ExponentialBackoff(initial=from_ms(10), max=from_ms(1000), multiplier=2),
)
# A push consumer must be given one. The group's own settings decide when a failed message comes again.
_CONSUMER_RETRIES = shapes.RetryPolicy(
    max_attempts=17, customized_backoff=shapes.CustomizedBackoff(next=[from_ms(1000)])
)


async def telemetry(context: Context) -> None:
    """A client's new stream takes the place of its last."""
    call, telemetries = context.call, context.client.telemetries
    if (replaced := telemetries.get(context.client_id)) is not None:
        replaced.until_end.close()
    own = telemetries[context.client_id] = Telemetry(call)
    try:
        while (data := await call.receive()) is not None:
            command = parse(shapes.TelemetryCommand, data)
            if command.HasField("settings"):
                answer = shapes.TelemetryCommand(status=OK, settings=_settings_for(context, command.settings))
                await call.send(answer.SerializeToString())
    finally:
        own.until_end.close()
        if telemetries.get(context.client_id) is own:
            del telemetries[context.client_id]
    await call.finish()


def _settings_for(context: Context, asked: Shape) -> Shape:
    settings = shapes.Settings(client_type=asked.client_type, metric=shapes.Metric())
    if asked.HasField("subscription"):
        settings.backoff_policy.CopyFrom(_CONSUMER_RETRIES)
        settings.subscription.group.CopyFrom(asked.subscription.group)
        settings.subscription.receive_batch_size = _RECEIVE_BATCH_SIZE
        settings.subscription.long_polling_timeout.seconds = LONG_POLL_S
    else:
        settings.backoff_policy.CopyFrom(_SEND_RETRIES)
        settings.publishing.max_body_size = MAX_BODY_BYTES
        for topic in asked.publishing.topics[: MAX_PRODUCER_GROUPS + 1]:
            take_checks(context, topic)
    return settings


def take_checks(context: Context, topic: Shape) -> None:
    """Have the topic's back-checks go to this client too, for as long as its stream lasts."""
    client, name = context.client, name_of(topic)
    check_name("topic", name)
    stream = client.telemetries.get(context.client_id)
    if stream is None or name in stream.checked_topics or not context.native.user.may(Right.PRODUCE, name):
        return
    if client.checked_count >= MAX_PRODUCER_GROUPS:
        raise LimitExceeded(f"a connection's producers can name {MAX_PRODUCER_GROUPS:,} topics. Use more clients.")
    # A copy, since the request that `topic` is part of may hold a large body.
    recipient = CheckRecipient(stream.call, shapes.Resource(namespace=topic.namespace, name=topic.name))
    stream.checked_topics.add(name)
    client.checked_count += 1
    context.producers.add(context.native, name, recipient)
    stream.until_end.callback(_stop_checks, client, context.producers, context.native, recipient)


def _stop_checks(
    client: ClientState, producers: CheckedProducers[CheckRecipient], native: NativeClient, recipient: CheckRecipient
) -> None:
    client.checked_count -= 1
    producers.remove(native, name_of(recipient.topic), recipient)


async def send_check(native: NativeClient, group: str, recipient: CheckRecipient, message: Message) -> Decision:
    """A producer that knows the decision sends it in a call of its own, and one that does not says nothing."""
    check = shapes.TransactionCheck(message=to_shape(message, recipient.topic), transaction_id=message.id)
    with trio.move_on_after(TIMEOUT_S) as sending:
        await recipient.telemetry.send(shapes.TelemetryCommand(status=OK, transaction_check=check).SerializeToString())
    if sending.cancelled_caught:  # the stream may have a part of the command
        recipient.telemetry.scope.cancel()
    return Decision.UNKNOWN
