"""Making a stopped broker the only voter of its group, when no peer can repair it or form a majority with it.

The recovered group gets a new id. Under the old one, old members that came back could form a second group
that clients would take for this one, or "repair" this log with other bytes at the same addresses. It also
keeps new messages from getting the ids of lost ones (see `protocol.ids`). The log's last entries may never have
committed, and the lost majority may have given their positions to other messages. So their messages get new ids too.

From the first write to the last, the identity says NEEDS_SNAPSHOT under the new id. A broker that is started in
between therefore serves nothing, and a second recovery trusts only the log. A log that retention has truncated
cannot rebuild the state store, so there the store is kept sound at every step, and the identity says RECOVERING.
"""

import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mqcluster.cluster.recovery.salvage import truncate_past_damage
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.errors import Conflict, Damaged, InvalidRequest
from mqcluster.protocol.ids import prefixes_of
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.net.handshake import HANDSHAKE_TIMEOUT_S, Introduction
from mqcluster.protocol.new_ids import successor_id
from mqcluster.replication.bootstrap import Denial, survey
from mqcluster.replication.commit_proof import committed_end
from mqcluster.replication.raft.membership import Configuration, Member, save_configuration, unpack_configuration
from mqcluster.storage.disk import Disk
from mqcluster.storage.gaps import NO_GAPS, Gaps
from mqcluster.storage.identity import Identity, Standing, new_member_id, save_identity
from mqcluster.storage.leaves import remove_state
from mqcluster.storage.records import COMMANDS, MEMBERS, Mark, make_entry
from mqcluster.storage.recovery import Verdict, truncate_tail
from mqcluster.storage.rewriting import rewrite_unsynced
from mqcluster.storage.segments import Segments, segment_name
from mqcluster.storage.state import Store
from mqcluster.storage.verify import Findings, OnProgress

# The new term is this far ahead, to pass any that the lost brokers are likely to have reached.
_TERM_LEAP = 1000
_ROWS_PER_CHECKPOINT = 10_000


class Plan(NamedTuple):
    """What a recovery will keep, and what it will do. The operator sees it before anything is written."""

    configuration: Configuration  # the old group's, as the kept entries have it
    address: str  # that the recovered broker will have
    others: tuple[str, ...]  # the addresses of the other old members
    kept: Mark  # the last entry that is kept
    committed_end: int  # the kept messages before this address keep their ids
    term: int  # the recovered group's first
    truncates_tail: bool  # something follows the kept entries
    rebuilds_state: bool  # the state store is made again from the log
    gaps: Gaps = NO_GAPS
    hole: int | None = None  # damage that the state store points into (see `salvage`)


def known_peers(findings: Findings) -> tuple[str, ...]:
    """Return the addresses of the group's brokers, this one included."""
    if findings.identity is not None:
        return findings.identity.peers
    configuration = configuration_in(findings)
    return () if configuration is None else tuple(member.address for member in configuration.members)


def configuration_in(findings: Findings) -> Configuration | None:
    return None if findings.last_configuration is None else unpack_configuration(*findings.last_configuration)


def make_plan(disk: Disk, findings: Findings, address: str | None) -> Plan:
    """Work out what can be kept, without writing anything. `address` is the one that the operator gave, if any."""
    configuration = configuration_in(findings)
    identity = findings.identity
    peers = known_peers(findings)
    if findings.log_start != 0 and findings.checkpoint is None:
        raise Damaged(
            f"the state store in {disk.path} is damaged, and a log that has been truncated cannot rebuild it. "
            "Use another broker's data, or a backup: mqcluster restore"
        )
    if configuration is None:
        raise Damaged(f"the log in {disk.path} has no sound first entry, so nothing can be kept. Use another broker's.")
    own_address = _own_address(findings, configuration)
    address = address or own_address
    if address is None:
        raise InvalidRequest(f"the data does not say which of {', '.join(peers)} this broker was. Give --listen.")
    Settings(disk.path, address)  # refuses an address that `join` would refuse
    checkpoint = findings.checkpoint
    store_is_unusable = identity is None or checkpoint is None or checkpoint.end > findings.sound.end
    members = dict.fromkeys((*peers, *(member.address for member in configuration.members)))
    return Plan(
        configuration,
        address,
        others=tuple(peer for peer in members if peer != (own_address or address)),
        kept=findings.sound,
        committed_end=_committed_end(disk, findings, configuration),
        term=max(findings.sound.term, identity.term if identity else 0) + _TERM_LEAP,
        truncates_tail=findings.written_bytes > findings.sound.end or findings.tail is not Verdict.CLEAN,
        rebuilds_state=not findings.log_start and store_is_unusable,
        gaps=findings.gaps,
        hole=findings.hole,
    )


def _own_address(findings: Findings, configuration: Configuration) -> str | None:
    """Return the address that this broker had, if its data says."""
    if findings.identity is not None and (member := configuration.by_id(findings.identity.member_id)) is not None:
        return member.address
    peers = known_peers(findings)
    return peers[0] if len(peers) == 1 else None


def _committed_end(disk: Disk, findings: Findings, configuration: Configuration) -> int:
    """Return the address up to which the sound entries are known to have committed."""
    sound_end = findings.sound.end
    identity = findings.identity
    is_only_voter = identity is not None and configuration.voters == [identity.member_id]
    # An only voter commits whatever it writes. Its learners may hold entries that it lost in a crash.
    if is_only_voter or len(configuration.members) == 1:
        return sound_end
    applied_end = 0 if findings.checkpoint is None else findings.checkpoint.end
    if applied_end >= sound_end:
        return sound_end
    with closing(Segments(disk)) as segments:
        return committed_end(applied_end, segments.scan(applied_end, sound_end))


async def refuse_if_group_lives(plan: Plan) -> None:
    """Raise `Conflict` if another broker of the group, or of a group that shares its past, is running or may be."""
    answers = (await survey(plan.others, load_credentials(), HANDSHAKE_TIMEOUT_S)).values()
    if denial := next((answer for answer in answers if isinstance(answer, Denial)), None):
        raise Conflict(f"cannot tell whether the group's other brokers are running: {denial}")
    own_prefixes = prefixes_of(plan.configuration.group_id)
    brokers = [answer for answer in answers if isinstance(answer, Introduction)]
    running = [broker.address for broker in brokers if own_prefixes & prefixes_of(broker.group_id)]
    if running:
        raise Conflict(
            f"brokers of this group are running, at {', '.join(running)}. If they make a majority, with this one or "
            "without it, just start it. Otherwise stop them, and recover the one whose log `verify` shows furthest on."
        )


def recover(disk: Disk, plan: Plan, on_progress: OnProgress) -> Path | None:
    """Carry out the plan in a locked directory. Return the folder that holds the bytes that were removed, if any."""
    old = plan.configuration
    kept = plan.kept
    group_id = successor_id(old.group_id, plan.committed_end)
    standing = Standing.RECOVERING if plan.gaps.log_start else Standing.NEEDS_SNAPSHOT
    identity = Identity(new_member_id(), standing, group_id, old.group_name, peers=(plan.address,), term=plan.term)
    only_member = Member(identity.member_id, plan.address, voter=True)
    configuration = old._replace(log_index=kept.index + 1, group_id=group_id, members=(only_member,))
    entry = make_entry(kept.end, configuration.log_index, plan.term, MEMBERS, [configuration.pack()])
    save_identity(disk, identity)
    with closing(Segments(disk)) as segments:
        rewrite_unsynced(segments)
        aside = _save_aside(segments, kept.end) if plan.truncates_tail else None
        truncate_tail(segments, plan.gaps.whole_from if plan.hole is None else kept.end, kept.end)
        segments.write(kept.end, entry.record or b"")
        truncate_tail(segments, kept.end, entry.end)
        if plan.rebuilds_state:
            remove_state(disk)
        with closing(Store.open(disk, create=plan.rebuilds_state)) as store:
            _replay(segments, store, entry.mark, on_progress)
            if plan.hole is not None:
                aside = aside or _new_folder(disk, plan.hole)
                truncate_past_damage(segments, store, aside, on_progress)
    save_identity(disk, identity._replace(standing=Standing.SOUND))
    return aside


def _new_folder(disk: Disk, address: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"cut-at-{address}-", dir=disk.path))
    disk.sync()
    return folder


def _save_aside(segments: Segments, address: int) -> Path:
    """Keep the log from `address` on, in files that are named after their first byte, as segments are."""
    disk = segments.disk
    aside = Disk(_new_folder(disk, address))
    rest_of_segment_bytes = -address % segments.segment_bytes
    next_start = address + rest_of_segment_bytes
    if address < next_start:
        with aside.open(segment_name(address), writable=True) as file:
            for start in range(address, next_start, MIB):
                piece = segments.read(start, min(MIB, next_start - start))
                if piece != bytes(len(piece)):  # a segment's unwritten part is zeros
                    file.write(start - address, piece)
            file.sync()
    for start in segments.starts():
        if start >= next_start:  # moved, so that it needs no free space
            os.rename(disk.path / segment_name(start), aside.path / segment_name(start))
    aside.sync()
    return aside.path


def _replay(segments: Segments, store: Store, last: Mark, on_progress: OnProgress) -> None:
    """Apply the entries from the checkpoint up to `last`, and make that the checkpoint."""
    machine = Machine(store)
    for entry in segments.scan(store.checkpointed.end, last.end):
        if entry.kind == COMMANDS:
            machine.apply(entry)
        elif entry.kind == MEMBERS:
            save_configuration(store, entry)
        if store.unsaved_rows >= _ROWS_PER_CHECKPOINT:
            store.checkpoint(entry.mark)
        on_progress("Replaying the log", entry.end)
    store.checkpoint(last)
