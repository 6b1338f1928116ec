"""Saving a broker group's data to a file, which is private, and either complete or absent."""

import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import trio

from mqcluster.protocol import snapshots
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import (
    Conflict,
    ConnectionLost,
    Deposed,
    InvalidRequest,
    NotFound,
    NotLeader,
    ProtocolError,
    Unavailable,
)
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.reports import GroupStatus
from mqcluster.protocol.requests.replication import Backup
from mqcluster.protocol.util.platforms import sync_file, sync_folder

_RETRY_S = 0.1


class BackupInfo(NamedTuple):
    """Which broker group a backup holds, and the size of its file."""

    broker_group: str
    size_bytes: int


async def save_backup(
    status: Callable[[], Awaitable[Sequence[GroupStatus]]],
    credentials: Credentials,
    path: Path,
    broker_group: str | None,
    overwrite: bool,
    timeout_s: float,
    on_progress: Callable[[int], None],
) -> BackupInfo:
    """A copy that is cut short starts again at the leader, until `timeout_s` after the first failure."""
    give_up_at = None
    with _replacing(path, overwrite) as file:
        while True:
            group = _choose(await status(), broker_group)
            try:
                if group.leader is None:
                    raise NotLeader("it has no leader")
                await _copy(group.leader, credentials, file, timeout_s, on_progress)
                return BackupInfo(group.name, file.tell())
            except (ConnectionLost, Deposed, NotLeader, ProtocolError, Unavailable) as error:
                give_up_at = give_up_at or trio.current_time() + timeout_s
                if trio.current_time() >= give_up_at:
                    raise Unavailable(f"cannot back up broker group {group.name!r}: {error}. Try again.") from None
            await trio.sleep(_RETRY_S)


def _choose(groups: Sequence[GroupStatus], name: str | None) -> GroupStatus:
    chosen = [group for group in groups if name in (None, group.name)]
    names = ", ".join(group.name for group in groups)
    if not chosen:
        raise NotFound(f"there is no broker group {name!r}. Give one of {names}.")
    if len(chosen) > 1:
        raise InvalidRequest(f"a backup holds one broker group. Choose one of {names} with --broker-group.")
    return chosen[0]


async def _copy(
    leader: str, credentials: Credentials, file: BinaryIO, patience_s: float, on_progress: Callable[[int], None]
) -> None:
    file.seek(0)
    await trio.to_thread.run_sync(file.truncate)
    snapshots.write_preamble(file)
    async with connect_to(leader, credentials) as (connection, _):
        connection.send_request(1, Backup())
        async with aclosing(snapshots.receive_parts(connection, patience_s)) as parts:
            async for part in parts:
                await trio.to_thread.run_sync(snapshots.write_part, file, *part)
                on_progress(file.tell())
    file.flush()
    await trio.to_thread.run_sync(sync_file, file.fileno())


@contextmanager
def _replacing(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Give a new private file, which takes the place of `path` if the block ends well."""
    try:
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not a regular file. Give the name of the backup file to write.")
        if path.exists() and not overwrite:
            raise Conflict(f"{path} exists. Choose another name, or give --overwrite.")
        fd, partial_path = tempfile.mkstemp(prefix=".mqcluster-backup-", suffix=".partial", dir=path.parent)
        try:
            with open(fd, "wb") as file:
                yield file
            os.replace(partial_path, path)
        finally:
            Path(partial_path).unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}. Choose another place for it.") from None
