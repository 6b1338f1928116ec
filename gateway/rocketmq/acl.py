"""RocketMQ's ACL signatures. A request's access key is a user's name, and it is signed with that user's secret."""

import base64
import hmac

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import ANONYMOUS, User
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.protocol.errors import AccessDenied


def identify(request: Request, access: Access, *, anonymous: bool) -> tuple[User, bytes]:
    """Return the user, and the secret that it signed with."""
    fields = request.fields
    if "AccessKey" not in fields:
        if anonymous:
            return ANONYMOUS, b""
        raise AccessDenied(
            "the request is not signed. Give the client a user's name as its access key and the user's secret as "
            "its secret key, or start the server with --rocketmq-anonymous."
        )
    user = access.user(fields["AccessKey"])
    claimed = fields.get("Signature", "").encode()
    signed = "".join([fields[name] for name in sorted(fields) if name != "Signature"]).encode() + request.body
    # An unknown user costs as much as a known one, so the time taken does not tell which names exist.
    for secret in (b"",) if user is None else user.secrets:
        if hmac.compare_digest(base64.b64encode(hmac.digest(secret, signed, "sha1")), claimed) and user is not None:
            return user, secret
    raise AccessDenied(
        f"user {fields['AccessKey']!r:.70} is unknown here, or has another secret. Ask an operator for new credentials."
    )
