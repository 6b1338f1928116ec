"""The tokens in dashboard links.

The key is this process's own. So a token is of no use to whoever takes the port after the broker has gone,
and then hears it from a page that is still open. For the same reason, only this process need remember who logged out.
"""

import hmac
import math
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import User
from mqcluster.protocol.auth.credentials import Claim
from mqcluster.protocol.auth.dashboard_links import bind_to_login
from mqcluster.protocol.codec import encode
from mqcluster.protocol.limits import MAX_LINK_LIFETIME_S
from mqcluster.protocol.util.clock import current_clock

MAX_ENDED_LOGINS = 1000  # of one user


class Login(NamedTuple):
    """What a token says."""

    user: str  # empty for whoever holds the per-user secret or the servers' folder
    ends_at: int
    id: str  # the same at every broker

    def remaining_s(self) -> float:
        """Return a lifetime for links that end when this login does."""
        return min(max(0.001, self.ends_at - current_clock().wall()), MAX_LINK_LIFETIME_S)


@dataclass
class _Signer:
    """The key that signs one user's tokens, and the ids of the logins that the user has ended since it was made."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    ended: set[str] = field(default_factory=set)


class Tokens:
    """Issues this broker's tokens, checks them, and ends them."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._signers: defaultdict[str, _Signer] = defaultdict(_Signer)

    def issue(self, user: User, lifetime_s: float) -> str:
        """Return a token that counts once it is bound to a login."""
        return self._sign("" if user.peer else user.name, str(math.floor(current_clock().wall() + lifetime_s))) or ""

    def read(self, token: str) -> Login | None:
        """Return the login of a genuine token that has not expired. It may have been ended."""
        if token.count("~") != 3:
            return None
        name, ends_at, login_id, _ = token.split("~")
        issued = self._sign(name, ends_at)
        if issued is None or not hmac.compare_digest(token.encode(), bind_to_login(issued, login_id).encode()):
            return None
        return Login(name, int(ends_at), login_id) if current_clock().wall() < int(ends_at) else None

    def is_ended(self, login: Login) -> bool:
        return login.id in self._signers[login.user].ended

    def end(self, login: Login) -> None:
        if len(self._signers[login.user].ended) == MAX_ENDED_LOGINS:
            # A new key ends all of the user's logins here, so none of them has to be remembered.
            del self._signers[login.user]
        self._signers[login.user].ended.add(login.id)

    def _sign(self, name: str, ends_at: str) -> str | None:
        """The user's secrets are signed too, so that changing them or removing the user ends every login."""
        if (known := self._access.look_up(Claim(name))) is None:
            return None
        user, peer_secrets = known
        signature = hmac.digest(self._signers[name].key, encode((name, ends_at, user.secrets, peer_secrets)), "sha256")
        return f"{name}~{ends_at}~{signature.hex()}"
