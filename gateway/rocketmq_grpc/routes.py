"""Routes. Every topic has one queue, at the addresses that the client was given.

The gateway picks the real queue of each message, and a consumer gets messages from all of them. So a route never goes
out of date, and a client whose broker is gone simply connects to the next address.
"""

from mqcluster.client.routing.routes import survey
from mqcluster.gateway.rocketmq.native_client import deadline
from mqcluster.gateway.rocketmq_grpc.client_state import Context
from mqcluster.gateway.rocketmq_grpc.codes import OK, MessageType, TopicNotFound
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, name_of, shapes
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.layouts import no_such_topic
from mqcluster.protocol.limits import check_name

_READ_AND_WRITE = 4


async def query_route(context: Context, request: Shape) -> Shape:
    topic, user = name_of(request.topic), context.native.user
    check_name("topic", topic)
    if not (user.may(Right.PRODUCE, topic) or user.may(Right.CONSUME, topic)):
        raise user.refusal(Right.CONSUME, f"topic {topic!r}")
    if not context.creates_topics:
        found = await survey(context.native.cluster, topic, deadline(), certain=False)
        if found.layout is None:
            raise TopicNotFound(str(no_such_topic(topic)))
    return shapes.QueryRouteResponse(status=OK, message_queues=[_only_queue(request)])


async def query_assignment(context: Context, request: Shape) -> Shape:
    assignment = shapes.Assignment(message_queue=_only_queue(request))
    return shapes.QueryAssignmentResponse(status=OK, assignments=[assignment])


def _only_queue(request: Shape) -> Shape:
    return shapes.MessageQueue(
        topic=request.topic,
        permission=_READ_AND_WRITE,
        broker=shapes.Broker(name="mqcluster", endpoints=request.endpoints),
        accept_message_types=list(MessageType),
    )
