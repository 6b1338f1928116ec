"""Reading a send request, in either of its two spellings."""

from typing import NamedTuple

from mqcluster.gateway.rocketmq.bodies import COMPRESSED, expand
from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import MAX_QUEUES, check_body_size

_SHORT_NAMES = {
    "producerGroup": "a",
    "topic": "b",
    "queueId": "e",
    "sysFlag": "f",
    "bornTimestamp": "g",
    "flag": "h",
    "properties": "i",
    "reconsumeTimes": "j",
    "maxReconsumeTimes": "l",
    "batch": "m",
}


class SendRequest(NamedTuple):
    topic: str
    queue: int
    born_ms: int
    flag: int
    properties: str
    body: bytes
    is_batch: bool
    fields: dict[str, str]  # under their short names


def read_send(request: Request, max_body_bytes: int) -> SendRequest:
    fields, body = request.fields, request.body
    if request.code in (RequestCode.SEND_MESSAGE, RequestCode.SEND_REPLY_MESSAGE) or "b" not in fields:
        fields = {short: fields[name] for name, short in _SHORT_NAMES.items() if name in fields}
    try:
        topic, queue, system_flags = fields["b"], int(fields["e"]), int(fields["f"])
        born_ms, flag = int(fields["g"]), int(fields["h"])
    except (KeyError, ValueError):
        raise InvalidRequest("a send lacks its topic, queue, flags or time, or one is not a number.") from None
    if not (queue < MAX_QUEUES and 0 <= born_ms < 2**63 and -(2**31) <= flag < 2**31):
        raise InvalidRequest("a send's queue, flag or time is out of range.")
    if system_flags & COMPRESSED:
        body = expand(body, system_flags, max_body_bytes)
    elif len(body) > max_body_bytes:
        check_body_size(len(body), max_body_bytes)
    return SendRequest(
        topic, max(queue, 0), born_ms, flag, fields.get("i", ""), body, fields.get("m") == "true", fields
    )
