"""The protocol's messages, with only the fields that the gateway reads or writes.

An enumeration is declared as `int32`, and a map as a list of pairs. Those are the same on the wire.
"""

from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from mqcluster.protocol.errors import InvalidRequest

Shape = Any  # an instance of one of these. Protobuf makes their classes at run time, so mypy cannot follow them

# Each field is "[repeated] type name number", as in a .proto file.
_MESSAGES = {
    "Time": ["int64 seconds 1", "int32 nanos 2"],  # a timestamp, or a duration
    "Status": ["int32 code 1", "string message 2"],
    "Resource": ["string namespace 1", "string name 2"],
    "Pair": ["string key 1", "string value 2"],
    "Digest": ["int32 type 1", "string checksum 2"],
    "FilterExpression": ["int32 type 1", "string expression 2"],
    "Broker": ["string name 1", "bytes endpoints 3"],  # endpoints are only ever given back, so they stay unread
    "MessageQueue": [
        "Resource topic 1",
        "int32 permission 3",
        "Broker broker 4",
        "repeated int32 accept_message_types 5",
    ],
    "SystemProperties": [
        "string tag 1",
        "repeated string keys 2",
        "string message_id 3",
        "Digest body_digest 4",
        "int32 body_encoding 5",
        "int32 message_type 6",
        "Time born_timestamp 7",
        "string born_host 8",
        "Time store_timestamp 9",
        "Time delivery_timestamp 11",
        "string receipt_handle 12",
        "int32 queue_id 13",
        "int64 queue_offset 14",
        "int32 delivery_attempt 16",
        "string message_group 17",
    ],
    "Message": [
        "Resource topic 1",
        "repeated Pair user_properties 2",
        "SystemProperties system_properties 3",
        "bytes body 4",
    ],
    # Settings, and the commands that carry them
    "ExponentialBackoff": ["Time initial 1", "Time max 2", "float multiplier 3"],
    "CustomizedBackoff": ["repeated Time next 1"],
    "RetryPolicy": [
        "int32 max_attempts 1",
        "ExponentialBackoff exponential_backoff 2",
        "CustomizedBackoff customized_backoff 3",
    ],
    "Publishing": ["repeated Resource topics 1", "int32 max_body_size 2"],
    "Subscription": ["Resource group 1", "int32 receive_batch_size 4", "Time long_polling_timeout 5"],
    "Metric": ["bool on 1"],
    "Settings": [
        "int32 client_type 1",
        "RetryPolicy backoff_policy 3",
        "Publishing publishing 5",
        "Subscription subscription 6",
        "Metric metric 8",
    ],
    "TransactionCheck": ["Message message 1", "string transaction_id 2"],
    "TelemetryCommand": ["Status status 1", "Settings settings 2", "TransactionCheck transaction_check 5"],
    # Requests and responses. Every response has its status as field 1, so `StatusResponse` can stand for any.
    "StatusResponse": ["Status status 1"],
    "UnreadRequest": [],
    "QueryRouteRequest": ["Resource topic 1", "bytes endpoints 2"],
    "QueryRouteResponse": ["Status status 1", "repeated MessageQueue message_queues 2"],
    "QueryAssignmentRequest": ["Resource topic 1", "bytes endpoints 3"],
    "Assignment": ["MessageQueue message_queue 1"],
    "QueryAssignmentResponse": ["Status status 1", "repeated Assignment assignments 2"],
    "SendMessageRequest": ["repeated Message messages 1"],
    "SendResultEntry": [
        "Status status 1",
        "string message_id 2",
        "string transaction_id 3",
        "int64 offset 4",
        "string recall_handle 5",
    ],
    "SendMessageResponse": ["Status status 1", "repeated SendResultEntry entries 2"],
    "RecallMessageRequest": ["string recall_handle 2"],
    "RecallMessageResponse": ["Status status 1", "string message_id 2"],
    "EndTransactionRequest": ["string transaction_id 3", "int32 resolution 4", "int32 source 5"],
    "ReceiveMessageRequest": [
        "Resource group 1",
        "MessageQueue message_queue 2",
        "FilterExpression filter_expression 3",
        "int32 batch_size 4",
        "Time invisible_duration 5",
        "bool auto_renew 6",
        "Time long_polling_timeout 7",
        "string attempt_id 8",
    ],
    "ReceiveMessageResponse": ["Status status 1", "Message message 2", "Time delivery_timestamp 3"],
    "AckMessageEntry": ["string message_id 1", "string receipt_handle 2", "Status status 3"],
    "AckMessageRequest": ["repeated AckMessageEntry entries 3"],
    "AckMessageResponse": ["Status status 1", "repeated AckMessageEntry entries 2"],
    "ChangeInvisibleDurationRequest": ["string receipt_handle 3", "Time invisible_duration 4"],
    "ChangeInvisibleDurationResponse": ["Status status 1", "string receipt_handle 2"],
    "ForwardToDeadLetterQueueRequest": ["string receipt_handle 3"],
}


def _make_classes() -> SimpleNamespace:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="mqcluster/rocketmq.proto", package="mqcluster", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for declaration in fields:
            *repeated, type_name, name, number = declaration.split()
            label = field_proto.LABEL_REPEATED if repeated else field_proto.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if type_name in _MESSAGES:
                field.type_name = type_name
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
    classes = message_factory.GetMessages([file])
    return SimpleNamespace(**{name: classes[f"mqcluster.{name}"] for name in _MESSAGES})


shapes = _make_classes()


def to_ms(time: Shape) -> int:
    return int(time.seconds * 1000 + time.nanos // 1_000_000)


def from_ms(time_ms: int) -> Shape:
    seconds, rest_ms = divmod(time_ms, 1000)
    return shapes.Time(seconds=seconds, nanos=rest_ms * 1_000_000)


def name_of(resource: Shape) -> str:
    """Return a topic's or a group's name. A namespace goes in front, as it does in the older protocol."""
    return f"{resource.namespace}%{resource.name}" if resource.namespace else str(resource.name)


def parse(shape: Any, data: bytes | None) -> Shape:
    if data is None:
        raise InvalidRequest("the call ended before its request was whole.")
    try:
        request = shape.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the request is not a well-formed {shape.__name__}.") from None
    request.DiscardUnknownFields()  # or an answer that repeats a part for each message would repeat them too
    return request
