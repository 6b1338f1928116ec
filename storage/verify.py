"""Checking a stopped broker's data directory, without changing it."""

import errno
import fcntl
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from mqcluster.protocol.errors import Conflict, Damaged, NotFound
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.schema import from_plain
from mqcluster.storage.disk import Disk
from mqcluster.storage.gaps import NO_GAPS, Gaps
from mqcluster.storage.holes import THINNED_FILE
from mqcluster.storage.identity import IDENTITY_FILE, Identity, Standing, identity_copies
from mqcluster.storage.leaves import END_KEY, STATE_FILE, WAL_FILE, Leaves
from mqcluster.storage.records import HEADER, MEMBERS, ORIGIN, LogDamaged, Mark, StoredConfiguration
from mqcluster.storage.recovery import Verdict, read_tail
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import CONFIGURATION_KEY, Store
from mqcluster.storage.watermark import read_watermark

OnProgress = Callable[[str, int], None]  # what is being done, and how many bytes of it so far


class Findings(NamedTuple):
    """What `examine` has learned about a data directory."""

    identity: Identity | None
    damaged_identity_copies: int
    checkpoint: Mark | None  # of the state store, if that can be trusted
    state_damage: str | None
    sound: Mark  # the end of the entries before the first damage
    written_bytes: int  # how far the log is known to have reached
    tail: Verdict
    last_configuration: StoredConfiguration | None  # as of the sound entries
    log_start: int | None = 0  # None if the log's start is gone, and no state store says where it was truncated
    hole: int | None = None  # the first damage before the checkpoint of a truncated log. `sound` looks past it
    gaps: Gaps = NO_GAPS

    @property
    def unfinished(self) -> bool:
        return self.identity is not None and self.identity.standing is Standing.RECOVERING

    @property
    def log_damaged(self) -> bool:
        return self.written_bytes > self.sound.end or self.hole is not None

    @property
    def damaged(self) -> bool:
        return bool(self.damaged_identity_copies or self.state_damage or self.log_damaged or self.unfinished)


def check_data_directory(path: Path) -> None:
    disk = Disk(path)
    if not path.is_dir():
        raise NotFound(f"there is no directory {path}. Give a broker's --data-dir.")
    if not ({IDENTITY_FILE, STATE_FILE} & set(disk.names()) or Segments(disk).starts()):
        raise NotFound(f"{path} holds no broker's data. Give a broker's --data-dir.")


@contextmanager
def hold_unchanged(path: Path) -> Iterator[Disk]:
    """Keep brokers out of an existing data directory. It writes nothing, so the directory may be read-only."""
    check_data_directory(path)
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((path / "lock").open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass  # a copy that no broker has opened
        except BlockingIOError:
            raise Conflict(
                f"the data directory {path} is locked by a running broker. Stop it first, "
                "or check it as it runs with: mqcluster scrub"
            ) from None
        yield Disk(path)


def examine(disk: Disk, on_progress: OnProgress) -> Findings:
    """Check both copies of the identity, every leaf of the state store, and the log up to its first damage."""
    copies = identity_copies(disk)
    identity = next((copy for copy in copies if copy is not None), None)
    standing = None if identity is None else identity.standing
    if standing is Standing.EMPTY:
        return Findings(identity, copies.count(None), None, None, ORIGIN, 0, Verdict.CLEAN, None)
    state = _State()
    state_damage = None
    try:
        if identity is not None and identity.needs_snapshot:
            raise Damaged("the state store is incomplete, since a repair or a recovery did not finish")
        state = _check_state(disk, on_progress)
    except Damaged as damage:
        state_damage = str(damage)
    checkpoint = state.checkpoint
    with closing(Segments(disk)) as segments:
        log = _check_log(segments, state.gaps, checkpoint, on_progress)
        tail = read_tail(segments, log.sound).verdict
        start_is_gone = bool(segments.starts()) and not any(segments.read(0, HEADER.size))
        start_is_unknown = checkpoint is None and (start_is_gone or THINNED_FILE in disk.names())
    written_bytes = max(log.sound.end, read_watermark(disk) or 0, checkpoint.end if checkpoint else 0)
    if checkpoint is not None and checkpoint.end <= log.sound.end and not log.met_checkpoint:
        checkpoint = None
        state_damage = "the state store belongs to another log"
    return Findings(
        identity=identity,
        damaged_identity_copies=copies.count(None),
        checkpoint=checkpoint,
        state_damage=state_damage,
        sound=log.sound,
        written_bytes=written_bytes,
        tail=tail,
        last_configuration=_last_configuration(state, log.configuration),
        log_start=None if start_is_unknown else state.gaps.log_start,
        hole=log.hole,
        gaps=state.gaps,
    )


class _State(NamedTuple):
    """What a sound state store says. The defaults stand for a damaged one."""

    checkpoint: Mark | None = None
    gaps: Gaps = NO_GAPS
    configuration: StoredConfiguration | None = None


def _last_configuration(state: _State, in_log: StoredConfiguration | None) -> StoredConfiguration | None:
    """Once the log has been truncated, the newest configuration may be in the state store alone."""
    if not state.gaps.log_start or state.configuration is None:
        return in_log
    if in_log is None or in_log.log_index < state.configuration.log_index:
        return state.configuration
    return in_log


def _check_state(disk: Disk, on_progress: OnProgress) -> _State:
    # SQLite writes to a database that it opens after a crash, so it is given a copy.
    with tempfile.TemporaryDirectory(prefix="mqcluster-verify-") as folder:
        copy = Disk(Path(folder))
        for name in {STATE_FILE, WAL_FILE}.intersection(disk.names()):
            try:
                shutil.copyfile(disk.path / name, copy.path / name)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                raise Damaged(f"the state store cannot be read: {error.strerror}") from None
        with closing(Leaves(copy.path / STATE_FILE)) as leaves:
            key = b""
            checked_bytes = 0
            while key != END_KEY:
                sealed, key = leaves.sealed_from(key, MIB)
                checked_bytes += sum(map(len, sealed))
                on_progress("Checking the state store", checked_bytes)
        with closing(Store.open(copy)) as store:
            if not store.checkpointed.index:
                raise Damaged("the state store has no checkpoint")
            stored = store.get(CONFIGURATION_KEY)
            configuration = None if stored is None else from_plain(stored, StoredConfiguration)
            return _State(store.checkpointed, store.gaps, configuration)


class _Log(NamedTuple):
    """What a scan of the log has found."""

    sound: Mark
    configuration: StoredConfiguration | None = None
    met_checkpoint: bool = False
    hole: int | None = None


def _check_log(segments: Segments, gaps: Gaps, checkpoint: Mark | None, on_progress: OnProgress) -> _Log:
    """Read up to the first damage. In a truncated log, note damage before the checkpoint, and go on from there."""
    checked_bytes = 0

    def on_read(size_bytes: int) -> None:
        nonlocal checked_bytes
        checked_bytes += size_bytes
        if checked_bytes % MIB < size_bytes:
            on_progress("Checking the log", checked_bytes)

    for run in gaps.kept(0, sys.maxsize):
        log = _scan(segments, Mark(0, 0, run.start), run.stop, checkpoint, on_read)
        if log.sound.end < run.stop:
            break
    if gaps.log_start and checkpoint is not None and log.sound.end < checkpoint.end:
        after = _scan(segments, checkpoint, sys.maxsize, None, on_read)
        return after._replace(met_checkpoint=True, hole=log.sound.end)
    return log


def _scan(segments: Segments, sound: Mark, end: int, checkpoint: Mark | None, on_read: Callable[[int], None]) -> _Log:
    configuration = None
    met_checkpoint = False
    with suppress(LogDamaged):
        for entry in segments.scan(sound.end, end):
            follows_a_gap = sound.end and not sound.index  # so its index is not known
            if not follows_a_gap and (entry.index != sound.index + 1 or entry.term < sound.term):
                break
            if entry.kind == MEMBERS:
                configuration = StoredConfiguration(entry.index, bytes(entry.payload))
            on_read(entry.end - entry.address)
            sound = entry.mark
            met_checkpoint |= sound == checkpoint
    return _Log(sound, configuration, met_checkpoint)
