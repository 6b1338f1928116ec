"""The codes of RocketMQ's requests and responses, under the names that RocketMQ gives them."""

from typing import Final

from mqcluster.protocol.errors import (
    AccessDenied,
    DiskFull,
    Error,
    InternalError,
    InvalidRequest,
    NotFound,
    Unavailable,
)


class RequestCode:
    """What a request asks for."""

    SEND_MESSAGE: Final = 10
    PULL_MESSAGE: Final = 11
    QUERY_MESSAGE: Final = 12
    QUERY_CONSUMER_OFFSET: Final = 14
    UPDATE_CONSUMER_OFFSET: Final = 15
    UPDATE_AND_CREATE_TOPIC: Final = 17
    GET_BROKER_RUNTIME_INFO: Final = 28
    SEARCH_OFFSET_BY_TIMESTAMP: Final = 29
    GET_MAX_OFFSET: Final = 30
    GET_MIN_OFFSET: Final = 31
    GET_EARLIEST_MSG_STORETIME: Final = 32
    VIEW_MESSAGE_BY_ID: Final = 33
    HEART_BEAT: Final = 34
    UNREGISTER_CLIENT: Final = 35
    CONSUMER_SEND_MSG_BACK: Final = 36
    END_TRANSACTION: Final = 37
    GET_CONSUMER_LIST_BY_GROUP: Final = 38
    LOCK_BATCH_MQ: Final = 41
    UNLOCK_BATCH_MQ: Final = 42
    CHECK_CLIENT_CONFIG: Final = 46
    GET_ROUTEINFO_BY_TOPIC: Final = 105
    GET_BROKER_CLUSTER_INFO: Final = 106
    GET_TOPIC_STATS_INFO: Final = 202
    GET_CONSUMER_CONNECTION_LIST: Final = 203
    GET_ALL_TOPIC_LIST_FROM_NAMESERVER: Final = 206
    GET_CONSUME_STATS: Final = 208
    DELETE_TOPIC_IN_BROKER: Final = 215
    DELETE_TOPIC_IN_NAMESRV: Final = 216
    QUERY_TOPIC_CONSUME_BY_WHO: Final = 300
    SEND_MESSAGE_V2: Final = 310  # its fields have names of one letter
    SEND_BATCH_MESSAGE: Final = 320
    SEND_REPLY_MESSAGE: Final = 324
    SEND_REPLY_MESSAGE_V2: Final = 325
    GET_TOPIC_CONFIG: Final = 351
    LITE_PULL_MESSAGE: Final = 361
    # From the server to a client.
    CHECK_TRANSACTION_STATE: Final = 39
    NOTIFY_CONSUMER_IDS_CHANGED: Final = 40
    PUSH_REPLY_MESSAGE_TO_CLIENT: Final = 326


class ResponseCode:
    """How a request ended."""

    SUCCESS: Final = 0
    SYSTEM_ERROR: Final = 1
    SYSTEM_BUSY: Final = 2
    REQUEST_CODE_NOT_SUPPORTED: Final = 3
    MESSAGE_ILLEGAL: Final = 13
    SERVICE_NOT_AVAILABLE: Final = 14
    NO_PERMISSION: Final = 16
    TOPIC_NOT_EXIST: Final = 17
    PULL_NOT_FOUND: Final = 19
    PULL_RETRY_IMMEDIATELY: Final = 20
    PULL_OFFSET_MOVED: Final = 21
    QUERY_NOT_FOUND: Final = 22
    SUBSCRIPTION_PARSE_FAILED: Final = 23
    CONSUMER_NOT_ONLINE: Final = 206


SENDS: Final = frozenset((RequestCode.SEND_MESSAGE, RequestCode.SEND_MESSAGE_V2, RequestCode.SEND_BATCH_MESSAGE))


def response_code_of(error: Error, request_code: int) -> int:
    if isinstance(error, AccessDenied):
        return ResponseCode.NO_PERMISSION
    if isinstance(error, NotFound):
        return ResponseCode.TOPIC_NOT_EXIST
    if isinstance(error, DiskFull | Unavailable):
        return ResponseCode.SERVICE_NOT_AVAILABLE
    if isinstance(error, InvalidRequest | InternalError) and request_code in SENDS:
        return ResponseCode.MESSAGE_ILLEGAL  # a producer does not try these again
    if isinstance(error, InvalidRequest) and request_code == RequestCode.CHECK_CLIENT_CONFIG:
        return ResponseCode.SUBSCRIPTION_PARSE_FAILED
    return ResponseCode.SYSTEM_ERROR
