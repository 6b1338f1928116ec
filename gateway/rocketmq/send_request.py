"""Reading the header of a send. In its V2 form, each field's name is one letter."""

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
    """A message that a producer has sent, or a batch of them, with the body decompressed."""

    topic: str
    queue: int
    born_ms: int
    flag: int
    properties: str
    body: bytes
    is_batch: bool
    fields: dict[str, str]  # under their short names

    def field(self, name: str, default: str) -> str:
        """Return another field of the header, by its long name."""
        return self.fields.get(_SHORT_NAMES[name], default)


def read_send(request: Request, max_body_bytes: int) -> SendRequest:
    fields = request.fields
    body = request.body
    if request.code in (RequestCode.SEND_MESSAGE, RequestCode.SEND_REPLY_MESSAGE) or "b" not in fields:
        fields = {short: fields[name] for name, short in _SHORT_NAMES.items() if name in fields}
    try:  # every send passes here, so the short names are written out
        topic = fields["b"]
        queue = int(fields["e"])
        system_flags = int(fields["f"])
        born_ms = int(fields["g"])
        flag = int(fields["h"])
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
