"""The requests whose refusal a client would misread, so that it gets no answer instead.

These clients do treat a timeout as a failure. They then keep the message, or ask again, or tell their program.
"""

from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.frames import GO, JAVA, Request

# The Go client (v2.1.2) takes any answer to these for success. After a send-back it commits past the message.
_GO_TAKES_FOR_SUCCESS = frozenset(
    (
        RequestCode.CONSUMER_SEND_MSG_BACK,
        RequestCode.UPDATE_AND_CREATE_TOPIC,
        RequestCode.DELETE_TOPIC_IN_BROKER,
        RequestCode.DELETE_TOPIC_IN_NAMESRV,
    )
)


def would_misread(request: Request, response_code: int) -> bool:
    if request.language == GO:
        return request.code in _GO_TAKES_FOR_SUCCESS
    # Java 4.9 takes any refusal here for "the group has no offset", and by default skips to the end of the queue.
    return (
        request.language == JAVA
        and request.code == RequestCode.QUERY_CONSUMER_OFFSET
        and response_code != ResponseCode.QUERY_NOT_FOUND
    )
