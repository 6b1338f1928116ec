"""Every replica's part in comparing the state: it digests a slice when asked, and gives up its state when told.

Nothing of this is in the log. The leader names its newest entry, which no replica can have passed yet, and each takes
its digest just after it has applied that entry. `state_comparison` is the leader's part.
"""

from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.raft.messages import Digest, Network, ReplaceState, RequestDigest, StateCheckMessage
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.repair import Repairer, StateDiffers
from mqcluster.storage.digest import digest_slice
from mqcluster.storage.state import Store


class StateCheck:
    """Answers the leader's requests for digests. On the leader, it also sends them and gathers the answers."""

    def __init__(self, replica: Replica, store: Store, network: Network, repairer: Repairer) -> None:
        self.waiting: RequestDigest | None = None  # for its entry to be applied here
        self.answers: dict[str, Digest] = {}  # to this broker's newest request, by member
        self.answered = Signal()
        self._replica = replica
        self._store = store
        self._network = network
        self._repairer = repairer
        self._asker = ""  # of the request that waits
        self._asked: RequestDigest | None = None

    def ask(self, term: int, members: set[str], start_key: bytes) -> None:
        """Ask members, this one among them, for the digest of a slice. Earlier requests are forgotten."""
        request = self._asked = RequestDigest(term, self._replica.log.last.index, start_key)
        self.answers = {}
        for peer in members - {self._replica.id}:
            self._network.request(peer, request)
        self._accept(self._replica.id, request)

    def receive(self, peer: str, message: StateCheckMessage) -> None:
        if isinstance(message, Digest):
            self._note_answer(peer, message)
        elif not self._follows(peer, message.term):
            return
        elif isinstance(message, ReplaceState):
            self._repairer.give_up(StateDiffers(self._replica.withdraw(), message.sources))
        else:
            self._accept(peer, message)

    def answer_if_due(self) -> None:
        """Call it between entries. A request whose entry was passed gets no answer, and the leader makes another."""
        request = self.waiting
        applied_index = self._replica.log.applied.index
        if request is None or applied_index < request.index:
            return
        self.waiting = None
        if applied_index == request.index and (digest := digest_slice(self._store, request.start_key)) is not None:
            answer = Digest(request.index, request.start_key, *digest)
            if self._asker == self._replica.id:
                self._note_answer(self._asker, answer)
            else:
                self._network.reply(self._asker, answer)

    def _follows(self, peer: str, term: int) -> bool:
        follower = self._replica.follower
        return follower is not None and follower.leader == peer and follower.term == term

    def _accept(self, asker: str, request: RequestDigest) -> None:
        self._asker = asker
        self.waiting = request
        self.answer_if_due()

    def _note_answer(self, member: str, answer: Digest) -> None:
        asked = self._asked
        if asked is not None and answer.index == asked.index and answer.start_key == asked.start_key:
            self.answers[member] = answer
            self.answered.fire()
