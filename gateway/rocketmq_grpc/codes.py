"""The protocol's enumerations, and the status with which it reports each of mqcluster's errors."""

from enum import IntEnum

from mqcluster.gateway.rocketmq_grpc.shapes import Shape, shapes
from mqcluster.protocol.errors import (
    AccessDenied,
    Conflict,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    Unavailable,
    UnknownOutcome,
)


class Code(IntEnum):
    """How a request ended."""

    OK = 20000
    BAD_REQUEST = 40000
    INVALID_RECEIPT_HANDLE = 40013
    UNAUTHORIZED = 40100
    FORBIDDEN = 40300
    NOT_FOUND = 40400
    MESSAGE_NOT_FOUND = 40401
    TOPIC_NOT_FOUND = 40402
    PRECONDITION_FAILED = 42800
    TOO_MANY_REQUESTS = 42900
    INTERNAL_SERVER_ERROR = 50001
    NOT_IMPLEMENTED = 50100
    PROXY_TIMEOUT = 50400


class MessageType(IntEnum):
    """The kinds of message that the gateway takes."""

    NORMAL = 1
    FIFO = 2
    DELAY = 3
    TRANSACTION = 4


class Unauthorized(AccessDenied):
    """The caller has not shown who it is."""


class InvalidReceiptHandle(Conflict):
    """The consumer no longer has the message, which will come again unless it was acknowledged."""


class TopicNotFound(NotFound):
    """There is no such topic, and a send would not create it."""


class NotImplementedHere(InvalidRequest):
    """The protocol has the call, and the gateway does not."""


class TooManyRequests(LimitExceeded):
    """The connection has too much open. The same call can succeed later."""


# The first that fits counts.
_CODES = (
    (Unauthorized, Code.UNAUTHORIZED),
    (AccessDenied, Code.FORBIDDEN),
    (InvalidReceiptHandle, Code.INVALID_RECEIPT_HANDLE),
    (Conflict, Code.PRECONDITION_FAILED),
    (TopicNotFound, Code.TOPIC_NOT_FOUND),
    (NotFound, Code.NOT_FOUND),
    (NotImplementedHere, Code.NOT_IMPLEMENTED),
    (TooManyRequests, Code.TOO_MANY_REQUESTS),
    (InvalidRequest, Code.BAD_REQUEST),
    (Unavailable, Code.PROXY_TIMEOUT),
    (UnknownOutcome, Code.INTERNAL_SERVER_ERROR),
)

OK = shapes.Status(code=Code.OK)


def status_of(error: Error) -> Shape:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), Code.INTERNAL_SERVER_ERROR)
    return shapes.Status(code=code, message=str(error))
