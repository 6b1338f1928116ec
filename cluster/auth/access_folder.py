"""The operator's folder: the authority, the servers' credentials, and a file for each user."""

import fcntl
import os
import secrets
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from mqcluster.cluster.auth.users import User, format_users, read_users
from mqcluster.protocol.auth.credentials import AUTHORITIES_FILE, CERTIFICATE_FILE, PEER_SECRETS_FILE, USERS_FILE
from mqcluster.protocol.auth.private_files import read_text
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.util.platforms import sync_file
from mqcluster.storage.disk import Disk


def new_secret() -> str:
    return secrets.token_hex(32)


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, so that no server reads half of it. Only its owner can read it."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        temporary = Path(scratch, path.name)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            # When root edits the folder, the servers' account must still be able to read it.
            if os.geteuid() == 0:
                owner = path.parent.stat()
                os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
            sync_file(file.fileno())
        temporary.replace(path)
    Disk(path.parent).sync()


class AccessFolder:
    """The files that `mqcluster access` and `mqcluster user` keep, and the changes that they make to them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.server = path / "server"  # the part that is copied to every server
        self.authority = path / "authority.pem"
        self.authorities = self.server / AUTHORITIES_FILE
        self.certificate = self.server / CERTIFICATE_FILE
        self.peer_secrets = self.server / PEER_SECRETS_FILE
        self.users_file = self.server / USERS_FILE

    @property
    def copy_advice(self) -> str:
        return f"Copy {self.server} to every server. They read it within seconds, without a restart."

    def file_of(self, name: str) -> Path:
        """Return the path of the credentials that a user's programs are given."""
        return self.path / "users" / f"{name}.toml"

    def users(self) -> dict[str, User]:
        return read_users(self.users_file)

    def user(self, name: str) -> User:
        if (user := self.users().get(name)) is None:
            raise NotFound(f"there is no user {name!r}. To see those that exist, run: mqcluster user list")
        return user

    def save_user(self, user: User) -> None:
        write_private(self.users_file, format_users((self.users() | {user.name: user}).values()))
        self._write_file_of(user)

    def remove_user(self, name: str) -> None:
        write_private(self.users_file, format_users(user for user in self.users().values() if user.name != name))
        self.file_of(name).unlink(missing_ok=True)

    def trust(self, authorities: str) -> None:
        """Make these the authorities of the servers and of every user."""
        users = self.users()
        write_private(self.authorities, authorities)
        for user in users.values():
            self._write_file_of(user)

    def _write_file_of(self, user: User) -> None:
        authorities = read_text(self.authorities, private=False)
        fields = {"user": user.name, "secret": user.secrets[0].decode(), "authorities": authorities}
        write_private(self.file_of(user.name), tomli_w.dumps(fields, multiline_strings=True))


@contextmanager
def open_folder(path: Path) -> Iterator[AccessFolder]:
    """Lock the folder, so that commands which run together do not undo each other."""
    folder = AccessFolder(path)
    if not folder.server.is_dir():
        raise NotFound(
            f"there is no folder {folder.server}. Give the right --dir, or make it with: "
            f"mqcluster access init --dir {shlex.quote(str(path))} --hosts HOST,HOST,..."
        )
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(fd)
