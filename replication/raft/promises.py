"""Holds back whatever a replica says about its term or its vote, until both are synced."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mqcluster.replication.raft.messages import Network, RaftMessage
from mqcluster.storage.log import CommitLog

# The oldest are dropped beyond this. Every request is repeated until it is answered.
_HELD_MESSAGES = 64


class _Held(NamedTuple):
    """A message that waits for a sync, and the way that it will be sent."""

    send: Callable[[str, RaftMessage], None]
    peer: str
    message: RaftMessage


class Promises:
    """Sends messages as `Network` does, but only once the term and the vote that they rest on are on the disk."""

    def __init__(self, log: CommitLog, network: Network) -> None:
        self._log = log
        self._network = network
        self._held: deque[_Held] = deque(maxlen=_HELD_MESSAGES)

    def request(self, peer: str, message: RaftMessage) -> None:
        self._held.append(_Held(self._network.request, peer, message))
        self.release()

    def reply(self, peer: str, message: RaftMessage) -> None:
        if self._log.identity is self._log.durable_identity:
            self._network.reply(peer, message)
        else:
            self._held.append(_Held(self._network.reply, peer, message))

    def release(self) -> None:
        """Send what was held, if the sync is done."""
        while self._held and self._log.identity is self._log.durable_identity:
            held = self._held.popleft()
            held.send(held.peer, held.message)
