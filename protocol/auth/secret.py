"""The per-user secret, which lets one person's processes trust each other on loopback."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from mqcluster.protocol.auth.private_files import MIN_SECRET_CHARS, read_text
from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.util.platforms import sync_file


def secret_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "mqcluster", "secret")


def load_secret() -> bytes:
    """Return the secret, making it on first use."""
    path = secret_path()
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise AccessDenied(
            f"cannot use the secret in {path}: {error}. Set XDG_CONFIG_HOME to a folder that you can write."
        ) from None
    if len(secret := read_text(path).strip()) < MIN_SECRET_CHARS:
        raise AccessDenied(f"the secret in {path} is too short. Delete the file, and restart the brokers.")
    return secret.encode()


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary:
        temporary.write(secrets.token_hex(32) + "\n")
        temporary.flush()
        sync_file(temporary.fileno())
        # Of processes that start together, the first to link wins, and none sees half a file.
        with suppress(FileExistsError):
            os.link(temporary.name, path)
