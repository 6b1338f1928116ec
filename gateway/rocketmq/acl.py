"""RocketMQ's ACL signatures. A request's access key is a user's name, and it is signed with that user's secret."""

import base64
import hmac
from collections.abc import Callable
from typing import NamedTuple

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import ANONYMOUS, User
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.protocol.errors import AccessDenied


class Signer(NamedTuple):
    """Whose a request is."""

    user: User
    secret: bytes  # with which it was signed; empty if it was not


_NOBODY = Signer(ANONYMOUS, b"")


def identify(request: Request, access: Access, *, anonymous: bool) -> Signer:
    fields = request.fields
    if not fields.get("AccessKey"):  # the C++ client signs with an empty one
        return unsigned(anonymous=anonymous)
    claimed = fields.get("Signature", "").encode()
    signed = "".join([fields[name] for name in sorted(fields) if name != "Signature"]).encode() + request.body
    return find_signer(
        access, fields["AccessKey"], claimed, lambda secret: base64.b64encode(hmac.digest(secret, signed, "sha1"))
    )


def unsigned(*, anonymous: bool) -> Signer:
    if not anonymous:
        raise AccessDenied(
            "the request is not signed. Give the client a user's name as its access key and the user's secret as "
            "its secret key, or start the server with --rocketmq-anonymous."
        )
    return _NOBODY


def find_signer(access: Access, name: str, claimed: bytes, sign: Callable[[bytes], bytes]) -> Signer:
    """Return the user of that name, if `sign` makes the claimed signature from one of the user's secrets."""
    user = access.user(name)
    # An unknown user costs as much as a known one, so the time taken does not tell which names exist.
    for secret in (b"",) if user is None else user.secrets:
        if hmac.compare_digest(sign(secret), claimed) and user is not None:
            return Signer(user, secret)
    raise AccessDenied(
        f"user {name!r:.70} is unknown here, or has another secret. Ask an operator for new credentials."
    )
