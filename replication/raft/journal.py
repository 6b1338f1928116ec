"""The commit log, as the journal that pysyncobj expects: a list that starts at the last applied entry."""

from typing import Any

from mqcluster.protocol.codec import Buffer
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import NO_OP, Entry


class Journal:
    """Passes the library's reads and writes on to the commit log. The library chose the methods' names."""

    def __init__(self, log: CommitLog) -> None:
        self._log = log
        self._entries = log.entries

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, item: Any) -> Any:
        return self._entries[item]

    def add(self, command: Buffer, index: int, term: int, *place: int) -> None:
        if place:  # the rest of an `Entry` that a follower was sent
            self._log.append(Entry(command, index, term, *place))
        else:  # the only entry that the library writes itself: a new leader's no-op
            self._log.append_new(term, NO_OP)

    def deleteEntriesFrom(self, position: int) -> None:
        self._log.truncate_after(self._entries[position - 1].index)

    def setCurrentTerm(self, term: int, voted_for: str | None) -> None:
        self._log.identity = self._log.identity._replace(term=term, voted_for=voted_for)

    def setRaftCommitIndex(self, index: int) -> None:
        """Not stored: after a restart the checkpoint is a lower bound, and the leader supplies the rest."""

    def onOneSecondTimer(self) -> None:
        """Nothing is left to a timer."""
