"""What a server knows of access: its certificate, the peers' secret and the users, each as its file now has it."""

import os
import shlex
import ssl
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mqcluster.cluster.auth.users import ANONYMOUS, PEER, User, read_users
from mqcluster.protocol.auth.credentials import (
    CERTIFICATE_FILE,
    USERS_FILE,
    Claim,
    Credentials,
    CredentialsPath,
    load_credentials,
    local_credentials,
)
from mqcluster.protocol.auth.private_files import Watched, read_text
from mqcluster.protocol.auth.rights import EVERY_TOPIC
from mqcluster.protocol.errors import AccessDenied, InvalidRequest
from mqcluster.protocol.net.address import is_loopback, is_wildcard, split_address

# Without a servers' folder there is this one user, who has every right and the per-user secret.
LOCAL_USER = "local"


class ClaimedUser(NamedTuple):
    """Who a caller claims to be."""

    user: User
    secrets: tuple[bytes, ...]  # any of which proves it


class Access:
    """A server's certificate, secrets and users. Each is read again when its file changes."""

    def __init__(self, folder: CredentialsPath = None) -> None:
        """`folder` is the servers' folder. Without one there is no TLS, and only loopback addresses are allowed."""
        self.has_tls = folder is not None
        self._context: Callable[[], ssl.SSLContext | None] = lambda: None
        self._grpc_context: Callable[[], ssl.SSLContext | None] = lambda: None
        self._users: Callable[[], dict[str, User]]
        if folder is None:
            self.credentials = local_credentials()
            local = {LOCAL_USER: User(LOCAL_USER, self.credentials.current().secrets, admin=(EVERY_TOPIC,))}
            self._users = lambda: local
            return
        if not os.path.isdir(folder):
            raise AccessDenied(
                f"{os.fspath(folder)} is not a folder. A server's credentials are the folder `server` "
                "that `mqcluster access init` makes. Check --credentials and MQCLUSTER_CREDENTIALS, which beat a file."
            )
        self.credentials = load_credentials(folder)
        certificate = self.credentials.source / CERTIFICATE_FILE
        users = self.credentials.source / USERS_FILE
        self._context = Watched(partial(_load_tls_context, certificate), certificate).current
        self._grpc_context = Watched(partial(_load_tls_context, certificate, "h2"), certificate).current
        self._users = Watched(partial(read_users, users), users).current

    def refresh(self) -> None:
        """Look at every file now, so that a bad edit is logged before anyone needs it."""
        self._context()
        self._users()
        self.credentials.current()

    def check_listen(self, address: str) -> None:
        """Refuse an address that a gateway may not listen on."""
        if not self.has_tls:
            check_loopback([address])

    def tls_context(self, *, for_grpc: bool = False) -> ssl.SSLContext | None:
        """Return the current TLS context. Call it for each connection, since the certificate may have been renewed."""
        return self._grpc_context() if for_grpc else self._context()

    def user(self, name: str) -> User | None:
        return self._users().get(name)

    def users(self) -> Iterable[User]:
        return self._users().values()

    def acting_as(self, user: User) -> Credentials:
        """Return credentials with which any broker grants what `user`, or `ANONYMOUS`, may do at the time."""
        return self.credentials.acting_as(user.name)

    def look_up(self, claim: Claim) -> ClaimedUser | None:
        """Return who a caller claims to be, or None if there is no such user."""
        if not claim.by_peer:
            user = self.user(claim.user)
            return None if user is None else ClaimedUser(user, user.secrets)
        # A peer proves itself with the peers' secret, whether it acts as itself or for a user.
        if not claim.user:
            user = PEER
        elif claim.user == ANONYMOUS.name:
            user = ANONYMOUS
        else:
            user = self.user(claim.user)
        return None if user is None else ClaimedUser(user, self.credentials.current().secrets)


def check_addresses(listen: str, advertise: str | None, others: Iterable[str], *, has_tls: bool) -> None:
    """Refuse what a broker or a name server may not listen on, call itself, or dial."""
    named = [advertise or listen, *others]
    if not has_tls:
        check_loopback([listen, *named])
    if wildcard := next(filter(is_wildcard, named), None):
        raise InvalidRequest(
            f"{wildcard} means every address of a machine, so nobody can dial it. Give only --listen such an "
            "address, and say with --advertise HOST:PORT where others reach this server."
        )


def check_loopback(addresses: list[str]) -> None:
    """Refuse any address that another machine could reach, and say how to set up TLS."""
    if exposed := [address for address in addresses if not is_loopback(address)]:
        hosts = dict.fromkeys(split_address(address)[0] for address in exposed if not is_wildcard(address))
        raise InvalidRequest(
            f"{exposed[0]} is not a loopback address, so it needs TLS and credentials. Make them with: "
            f"mqcluster access init --hosts {shlex.quote(','.join(hosts) or 'HOST,HOST,...')} "
            "(list every server's host), then give each server --credentials access/server."
        )


def _load_tls_context(path: Path, *alpn_protocols: str) -> ssl.SSLContext:
    read_text(path)  # refuses a file that is missing, or that others can read
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    context.set_alpn_protocols(alpn_protocols)
    try:
        # Without a password, OpenSSL would ask at the terminal for that of an encrypted key.
        context.load_cert_chain(path, password="")
    except OSError:
        raise AccessDenied(
            f"{path} does not hold a certificate and its unencrypted key in PEM form. Copy it again."
        ) from None
    return context
