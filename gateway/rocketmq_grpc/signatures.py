"""Whose a call is. Its header `authorization` has a user's name, and its time signed with that user's secret."""

import hmac
import re
from collections.abc import Mapping

from mqcluster.cluster.auth.authentication import Access
from mqcluster.gateway.rocketmq.acl import Signer, find_signer, unsigned
from mqcluster.gateway.rocketmq_grpc.codes import Unauthorized
from mqcluster.protocol.errors import AccessDenied

# The Go client puts a region and a service after the name.
_AUTHORIZATION = re.compile(rb"MQv2-HMAC-SHA1 Credential=([^,/]*)[^,]*, SignedHeaders=[^,]*, Signature=(\w*)")


def identify(headers: Mapping[bytes, bytes], access: Access, *, anonymous: bool) -> Signer:
    """The time is not checked, since clients sign their local time and do not name its zone."""
    found = _AUTHORIZATION.fullmatch(headers.get(b"authorization", b""))
    signed = headers.get(b"x-mq-date-time", b"")
    try:
        if found is None or not found[1]:
            return unsigned(anonymous=anonymous)
        name = found[1].decode(errors="replace")
        return find_signer(
            access, name, found[2].lower(), lambda secret: hmac.digest(secret, signed, "sha1").hex().encode()
        )
    except AccessDenied as refusal:
        raise Unauthorized(str(refusal)) from None
