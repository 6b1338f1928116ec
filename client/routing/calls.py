"""A request that a client has made, and has no answer to yet."""

import math
import secrets
from collections.abc import Callable
from typing import Any, Generic

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Error, ProtocolError
from mqcluster.protocol.requests.base import OperatorRequest, ReplyT, Request
from mqcluster.protocol.schema import to_plain


class Call(Generic[ReplyT]):
    """A request that is sent again after each failover, until it is answered or its deadline passes.

    `done` is called once, with the reply or an `Error`, and with the reply's blob.
    """

    __slots__ = (
        "blob",
        "deadline",
        "done",
        "head",
        "id",
        "in_doubt",
        "outage_s",
        "request",
        "sent",
        "sent_at",
        "writes",
    )

    def __init__(
        self,
        request: Request[ReplyT],
        blob: Buffer,
        deadline: float,
        done: Callable[[ReplyT | Error, memoryview], None],
        *,
        outage_s: float = math.inf,
    ) -> None:
        self.set_request(request)
        self.blob = blob
        self.deadline = deadline
        self.done: Callable[[ReplyT | Error, memoryview], None] = done
        self.outage_s = outage_s  # a long poll's deadline comes this soon after the leader is lost
        self.id = 0
        self.sent = False  # to the present leader, which has not answered
        self.sent_at = 0.0
        self.in_doubt = False  # an earlier attempt was never answered

    def set_request(self, request: Request[ReplyT]) -> None:
        """Set what is sent from now on. An operator's change gets its token here, so every repeat has the same."""
        if isinstance(request, OperatorRequest):
            request = request.with_token(secrets.token_hex(16))
        self.request = request
        self.head = tuple(to_plain(request))
        self.writes = request.is_write()

    def finish(self, result: Any, blob: memoryview) -> None:
        """Hand the caller the leader's answer, which is an `Error` or a reply that is not checked yet."""
        if not isinstance(result, Error):
            try:
                result = self.request.read_reply(result)
            except ProtocolError as error:
                result = error
        self.done(result, blob)
