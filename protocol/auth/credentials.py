"""What a caller proves itself with: the per-user secret, a user's file, or the servers' folder."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mqcluster.protocol.auth.private_files import Watched, check_secret, read_text, read_toml
from mqcluster.protocol.auth.secret import load_secret, secret_path
from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.net.forwards import Forwards

CredentialsPath = str | os.PathLike[str] | None

# In the servers' folder.
AUTHORITIES_FILE = "authorities.pem"
CERTIFICATE_FILE = "certificate.pem"
PEER_SECRETS_FILE = "peer-secrets"
USERS_FILE = "users.toml"

MAX_SECRETS = 2  # the present one, and during a rotation the one before


class Claim(NamedTuple):
    """Who a caller says that it is. With no user, it is a peer."""

    user: str = ""
    by_peer: bool = True  # it proves this with the peers' secret, not with the user's


@dataclass(frozen=True)
class Login:
    """What a caller presents in one handshake."""

    claim: Claim
    secrets: tuple[bytes, ...] = field(repr=False)  # the newest first
    tls: ssl.SSLContext | None


@dataclass(frozen=True)
class Credentials:
    """What a caller needs for each connection: a way to read its latest login, and the forwards that it trusts."""

    source: Path
    current: Callable[[], Login] = field(repr=False)  # follows changes to the files
    forwards: Forwards | None = None  # only a client has any

    def acting_as(self, user: str) -> "Credentials":
        """Return a peer's credentials with only the rights of `user`."""
        return replace(self, current=lambda: replace(self.current(), claim=Claim(user)))


def load_credentials(path: CredentialsPath = None) -> Credentials:
    """Read `path`, or else what MQCLUSTER_CREDENTIALS names, or else the per-user secret."""
    path = path or os.environ.get("MQCLUSTER_CREDENTIALS")
    if not path:
        return local_credentials()
    source = Path(path).absolute()
    if os.path.isdir(source):
        watched = Watched(partial(_read_folder, source), source / PEER_SECRETS_FILE, source / AUTHORITIES_FILE)
    else:
        watched = Watched(partial(_read_file, source), source)
    return Credentials(source, watched.current)


def local_credentials() -> Credentials:
    login = Login(Claim(), (load_secret(),), None)
    return Credentials(secret_path(), lambda: login)


def _read_file(path: Path) -> Login:
    fields = {key.lower(): value for key, value in read_toml(path).items()}
    user = fields.get("user")
    authorities = fields.get("authorities")
    if not (user and isinstance(user, str) and isinstance(authorities, str)):
        raise AccessDenied(f"{path} is not a user's credentials. Give a file that `mqcluster user add` has made.")
    return Login(Claim(user, by_peer=False), (check_secret(fields.get("secret"), path),), _trusting(authorities, path))


def _read_folder(folder: Path) -> Login:
    path = folder / PEER_SECRETS_FILE
    authorities = folder / AUTHORITIES_FILE
    if not os.path.lexists(path):
        raise AccessDenied(
            f"{folder} has no {PEER_SECRETS_FILE}. Give a user's file, or the folder `server` "
            "that `mqcluster access init` has made."
        )
    secrets = tuple(check_secret(secret, path) for secret in read_text(path).split() or [""])
    if len(secrets) > MAX_SECRETS:
        raise AccessDenied(f"{path} has more than {MAX_SECRETS} secrets. Keep one a line, the newest first.")
    return Login(Claim(), secrets, _trusting(read_text(authorities, private=False), authorities))


def _trusting(authorities: str, path: Path) -> ssl.SSLContext:
    """Return a context that checks the host's name, and trusts these authorities and none of the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_verify_locations(cadata=authorities.encode("ascii", "ignore").decode())
    except (ssl.SSLError, ValueError):
        raise AccessDenied(f"{path} holds no authority's certificate in PEM form. Copy it again.") from None
    return context
