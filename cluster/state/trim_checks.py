"""What lets a queue be trimmed safely, though it has more readers than one command can look at.

Each `TrimChosenQueues` looks at the next few, in order of id, and notes how far it has come. A new reader has a
higher id, so its turn is still to come. One that has had its turn and is then moved back lowers the note.
"""

import struct
from typing import NamedTuple

from mqcluster.storage.state import Store

_KEY = struct.Struct(">IH")  # topic id, queue


class TrimCheck(NamedTuple):
    """How far the check of a queue's readers has come."""

    last_id: int  # of the last subscription that was looked at
    first_owed: int  # none of those is owed a message before this offset


class TrimChecks:
    """The table of unfinished checks."""

    def __init__(self, store: Store) -> None:
        self._rows = store.table(b"B", TrimCheck)

    def take(self, topic_id: int, queue: int) -> TrimCheck | None:
        """Remove a queue's check, and return it."""
        key = _KEY.pack(topic_id, queue)
        if (check := self._rows.get(key)) is not None:
            self._rows.delete(key)
        return check

    def put(self, topic_id: int, queue: int, check: TrimCheck) -> None:
        self._rows.put(_KEY.pack(topic_id, queue), check)

    def note_owed(self, topic_id: int, queue: int, offset: int) -> None:
        """Say that some reader is now owed the messages from an offset on."""
        check = self._rows.get(_KEY.pack(topic_id, queue))
        if check is not None and offset < check.first_owed:
            self.put(topic_id, queue, check._replace(first_owed=offset))
