"""The numbers of RocketMQ's requests and results."""

from typing import Final

from mqcluster.protocol.errors import AccessDenied, DiskFull, Error, InvalidRequest, NotFound, Unavailable


class Ask:
    SEND: Final = 10
    PULL: Final = 11
    FIND_BY_KEY: Final = 12
    GET_OFFSET: Final = 14
    SET_OFFSET: Final = 15
    UPDATE_TOPIC: Final = 17
    BROKER_STATUS: Final = 28
    OFFSET_AT: Final = 29
    END_OFFSET: Final = 30
    START_OFFSET: Final = 31
    OLDEST_TIME: Final = 32
    FIND_BY_ID: Final = 33
    HEARTBEAT: Final = 34
    UNREGISTER: Final = 35
    SEND_BACK: Final = 36
    END_TRANSACTION: Final = 37
    LIST_MEMBERS: Final = 38
    LOCK: Final = 41
    UNLOCK: Final = 42
    CHECK_FILTER: Final = 46
    ROUTE: Final = 105
    CLUSTER: Final = 106
    TOPIC_STATUS: Final = 202
    LIST_CONNECTIONS: Final = 203
    LIST_TOPICS: Final = 206
    GROUP_PROGRESS: Final = 208
    DELETE_TOPIC: Final = 215
    DELETE_ROUTE: Final = 216
    LIST_READERS: Final = 300
    SEND_SHORT: Final = 310  # its fields have names of one letter
    SEND_BATCH: Final = 320
    REPLY: Final = 324
    REPLY_SHORT: Final = 325
    TOPIC_SETTINGS: Final = 351
    LITE_PULL: Final = 361
    # From the server to a client.
    CHECK_TRANSACTION: Final = 39
    MEMBERS_CHANGED: Final = 40
    TAKE_REPLY: Final = 326


class Result:
    OK: Final = 0
    FAILED: Final = 1
    BUSY: Final = 2
    NOT_SUPPORTED: Final = 3
    BAD_MESSAGE: Final = 13
    UNAVAILABLE: Final = 14
    DENIED: Final = 16
    NO_TOPIC: Final = 17
    NOTHING_NEW: Final = 19
    PULL_AGAIN: Final = 20
    OFFSET_MOVED: Final = 21
    NOT_FOUND: Final = 22
    BAD_FILTER: Final = 23
    NO_MEMBERS: Final = 206


SENDS: Final = frozenset((Ask.SEND, Ask.SEND_SHORT, Ask.SEND_BATCH))


def result_of(error: Error, ask: int) -> int:
    if isinstance(error, AccessDenied):
        return Result.DENIED
    if isinstance(error, NotFound):
        return Result.NO_TOPIC
    if isinstance(error, DiskFull | Unavailable):
        return Result.UNAVAILABLE
    if isinstance(error, InvalidRequest):  # a producer does not try these again
        return Result.BAD_MESSAGE if ask in SENDS else Result.BAD_FILTER if ask == Ask.CHECK_FILTER else Result.FAILED
    return Result.FAILED
