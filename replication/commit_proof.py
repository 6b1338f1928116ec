"""How far a log is known to be committed, from its entries alone.

A log does not record the commit index, and its last entries may never have reached a majority. But a leader appends an
entry only under certain conditions, so each entry proves something about those before it:

1. A leader appends nothing after its term's no-op until that has applied (`Replica.ready`).
2. It changes the configuration only once the last change has applied (`Replica.can_change_configuration`).
3. A small entry of commands notes how far the leader had applied, unless all earlier commands had (`Proposer.propose`).
4. It proposes an entry without that note only while less than 12 MiB of its log is unapplied (`Proposer.due`).

Only committed entries are applied, and whatever precedes a committed entry is committed too.

The bounds below describe logs that are already on disk, so they are not imported from the proposer. The proposer may
become stricter, but never more lenient. `tests/replication/test_commit_proof.py` holds it to that.
"""

from collections import deque
from collections.abc import Iterable

from mqcluster.protocol.limits import KIB, MIB
from mqcluster.storage.command_framing import pack_command, pack_times, unpack_applied_end, unpack_commands
from mqcluster.storage.records import COMMANDS, MEMBERS, NO_OP, Entry

_SMALL_BYTES = 64 * KIB
_ENTRY_COMMAND_BYTES = 8 * KIB
_IN_FLIGHT_BYTES = 12 * MIB

_TIMES_BYTES = len(pack_times(0, 0))
_COMMAND_HEADER_BYTES = len(pack_command(b"", b"")[0])


def committed_end(known_end: int, entries: Iterable[Entry]) -> int:
    """Return the address up to which a log is surely committed. `entries` follow `known_end`, which is."""
    proved = known_end
    last_end = dict.fromkeys((NO_OP, MEMBERS, COMMANDS), known_end)  # of the latest entry of each kind
    recent_addresses: deque[int] = deque()
    for entry in entries:
        recent_addresses.append(entry.address)
        while entry.address - recent_addresses[0] >= _IN_FLIGHT_BYTES:
            recent_addresses.popleft()
        if entry.kind == MEMBERS:
            proved = max(proved, last_end[NO_OP], last_end[MEMBERS])
        elif entry.kind == COMMANDS:
            proved = max(proved, last_end[NO_OP])
            if (applied_end := unpack_applied_end(entry)) is not None:
                proved = max(proved, applied_end)
            elif _is_small(entry):
                proved = max(proved, last_end[COMMANDS], recent_addresses[0])
            else:
                proved = max(proved, recent_addresses[0])
        last_end[entry.kind] = entry.end
    return proved


def _is_small(entry: Entry) -> bool:
    """Tell whether few bytes were waiting when an entry was proposed.

    An entry that is full of commands says nothing of that, however short it is: more may have waited behind them.
    """
    if len(entry.payload) - _TIMES_BYTES >= _SMALL_BYTES:
        return False
    command_bytes = sum(_COMMAND_HEADER_BYTES + len(command) for _, command in unpack_commands(entry))
    return command_bytes < _ENTRY_COMMAND_BYTES
