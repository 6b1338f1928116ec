"""The tokens in dashboard links.

The key is this process's own. So a token is of no use to whoever takes the port after the broker has gone,
and then hears it from a page that is still open.
"""

import hmac
import math
import secrets
import time
from typing import NamedTuple

from mqcluster.cluster.access import Access
from mqcluster.cluster.users import User
from mqcluster.protocol.codec import encode
from mqcluster.protocol.credentials import Claim


class Login(NamedTuple):
    user: str  # empty for whoever holds the per-user secret or the servers' folder
    ends_at: int


class Tokens:
    def __init__(self, access: Access) -> None:
        self._access, self._key = access, secrets.token_bytes(32)

    def issue(self, user: User, lifetime_s: float) -> str:
        return self._sign("" if user.peer else user.name, str(math.floor(time.time() + lifetime_s))) or ""

    def check(self, token: str) -> Login | None:
        name, _, rest = token.partition("~")
        ends_at = rest.partition("~")[0]
        expected = self._sign(name, ends_at)
        if expected is None or not hmac.compare_digest(token.encode(), expected.encode()):
            return None
        return Login(name, int(ends_at)) if time.time() < int(ends_at) else None

    def _sign(self, name: str, ends_at: str) -> str | None:
        """The user's secrets are signed too, so that changing them or removing the user ends every login."""
        if (found := self._access.look_up(Claim(name))) is None:
            return None
        user, peer_secrets = found
        signature = hmac.digest(self._key, encode((name, ends_at, user.secrets, peer_secrets)), "sha256")
        return f"{name}~{ends_at}~{signature.hex()}"
