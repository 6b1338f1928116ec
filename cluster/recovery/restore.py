"""Turning a backup into the data directory of a new group of one, which other brokers can then join."""

from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from mqcluster.cluster.recovery.recover import Plan, recover
from mqcluster.protocol.errors import Conflict, Damaged, ProtocolError
from mqcluster.protocol.snapshots import read_backup
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.raft.membership import load_configuration
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import IDENTITY_FILE, Identity, Standing, new_member_id, save_identity
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy, SnapshotWriter
from mqcluster.storage.state import Store
from mqcluster.storage.verify import OnProgress

_NOT_DATA = {"lock", "lost+found"}


def check_backup(file: BinaryIO, on_progress: OnProgress) -> None:
    """Read a backup through, and raise if it is incomplete or damaged."""
    for _ in read_backup(file):
        on_progress("Checking the backup", file.tell())


def restore(file: BinaryIO, data_dir: Path, address: str, on_progress: OnProgress, name: str | None = None) -> str:
    """Return the group's name. Nothing is written unless the whole backup is sound, and nothing is overwritten."""
    _refuse_unless_empty(data_dir)
    check_backup(file, on_progress)
    with lock_directory(data_dir) as disk:
        _refuse_unless_empty(data_dir)
        try:
            # If this process is killed, no broker takes what it leaves for a group's data.
            save_identity(disk, Identity(new_member_id(), Standing.RECOVERING))
            plan = _unpack(file, disk, address, on_progress)
            old = plan.configuration
            restored = old._replace(group_name=name or old.group_name, restored_ms=current_clock().wall_ms())
            plan = plan._replace(configuration=restored)
            recover(disk, plan, on_progress)
        except BaseException:
            _remove_data(disk)
            raise
    return plan.configuration.group_name


def _refuse_unless_empty(data_dir: Path) -> None:
    if data_dir.is_dir() and set(Disk(data_dir).names()) - _NOT_DATA:
        raise Conflict(f"{data_dir} is not empty, and a restore overwrites nothing. Choose a new --data-dir.")


def _remove_data(disk: Disk) -> None:
    """The identity goes last, since it is what marks the rest as unfinished."""
    names = set(disk.names()) - _NOT_DATA
    for name in names - {IDENTITY_FILE}:
        disk.remove(name)
    if IDENTITY_FILE in names:
        disk.remove(IDENTITY_FILE)


def _unpack(file: BinaryIO, disk: Disk, address: str, on_progress: OnProgress) -> Plan:
    """Write the backup's log and state store, and return the plan that makes a group of them."""
    with closing(Segments(disk)) as segments:
        writer = SnapshotWriter(LogCopy(segments))
        for kind, data in read_backup(file):
            try:
                writer.take(kind, data)
            except (Damaged, ProtocolError) as error:
                raise Damaged(f"the backup {file.name} is malformed ({error}). Use another.") from None
            on_progress("Restoring", file.tell())
    with closing(Store.open(disk)) as store:
        kept = store.checkpointed
        return Plan(
            configuration=load_configuration(store),
            address=address,
            others=(),
            kept=kept,
            committed_end=kept.end,  # a backup holds only what was applied
            term=kept.term + 1,
            truncates_tail=False,
            rebuilds_state=False,
            gaps=store.gaps,
        )
