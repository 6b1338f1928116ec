"""Holds back whatever a replica says about its term or its vote, until both are synced."""

from collections import deque
from collections.abc import Callable

from mqcluster.replication.raft.messages import Head, Network
from mqcluster.storage.log import CommitLog

# The oldest are dropped beyond this. Every request is repeated until it is answered.
_HELD_MESSAGES = 64


class Promises:
    def __init__(self, log: CommitLog, network: Network) -> None:
        self._log, self._network = log, network
        self._held: deque[tuple[Callable[[str, Head], None], str, Head]] = deque(maxlen=_HELD_MESSAGES)

    def request(self, peer: str, head: Head) -> None:
        self._held.append((self._network.request, peer, head))
        self.release()

    def reply(self, peer: str, head: Head) -> None:
        if self._log.identity is self._log.durable_identity:
            self._network.reply(peer, head)
        else:
            self._held.append((self._network.reply, peer, head))

    def release(self) -> None:
        while self._held and self._log.identity is self._log.durable_identity:
            send, peer, head = self._held.popleft()
            send(peer, head)
