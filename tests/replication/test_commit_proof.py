"""What a log proves to be committed had been applied by the leader that wrote it, under the proposer's real rules."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqcluster.protocol.limits import KIB, MIB
from mqcluster.replication import commit_proof, proposer
from mqcluster.replication.commit_proof import committed_end
from mqcluster.storage.command_framing import unpack_commands
from mqcluster.storage.records import COMMANDS, MEMBERS, NO_OP, ORIGIN, make_entry


class Leader:
    """A real proposer, on a replica whose entries apply only when the test says so."""

    successor = None
    term = 1

    def __init__(self):
        self.leader = self
        self.log = SimpleNamespace(last=ORIGIN, applied=ORIGIN)
        self.engine = SimpleNamespace(commit_index=0)
        self.entries = []
        self.proposer = proposer.Proposer(self)

    def propose(self, parts, kind=COMMANDS):
        entry = make_entry(self.log.last.end, self.log.last.index + 1, self.term, kind, parts)
        self.entries.append(entry)
        self.log.last = entry.mark
        return entry.index

    def submit(self, blob_bytes, command_bytes=10, count=1, cost=1):
        command = SimpleNamespace(encode=lambda: bytes(command_bytes), checked_cost=lambda: cost)
        for _ in range(count):
            self.proposer.add(command, bytes(blob_bytes), lambda _: None)
        self._propose_what_is_due()

    def commit_one(self):
        self.engine.commit_index = min(self.engine.commit_index + 1, self.log.last.index)
        self._propose_what_is_due()

    def apply_one(self):
        if self.log.applied != self.log.last:
            entry = self.entries[self.log.applied.index]
            self.engine.commit_index = max(self.engine.commit_index, entry.index)
            self.log.applied = entry.mark
            self.proposer.applied(entry.index, entry.term, list(unpack_commands(entry)))
            self._propose_what_is_due()

    def _propose_what_is_due(self):
        while self.proposer.due:
            self.proposer.propose(0, 0)

    def proved(self):
        return committed_end(0, self.entries)


SUBMISSIONS = st.one_of(
    st.tuples(st.sampled_from([0, KIB, 63 * KIB, 64 * KIB - 19, 64 * KIB - 18, MIB, 5 * MIB, 16 * MIB])),
    st.tuples(st.sampled_from([0, 100]), st.sampled_from([1016, 8183, 8184]), st.sampled_from([1, 7, 8, 70])),
)


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([Leader.commit_one, Leader.apply_one]) | SUBMISSIONS, max_size=20),
    st.sampled_from([0, 0.08]),
)
def test_no_more_is_proved_than_had_applied(steps, round_trip_s):
    leader = Leader()
    leader.proposer.set_round_trip(round_trip_s)
    for step in steps:
        if callable(step):
            step(leader)
        else:
            leader.submit(*step)
        assert leader.proved() <= leader.log.applied.end


def test_the_proposer_is_no_more_lenient_than_the_proof_assumes():
    assert proposer._SMALL_BYTES >= commit_proof._SMALL_BYTES
    assert proposer._ENTRY_BYTES >= commit_proof._SMALL_BYTES
    assert proposer._ENTRY_COMMAND_BYTES >= commit_proof._ENTRY_COMMAND_BYTES
    assert proposer._IN_FLIGHT_BYTES <= commit_proof._IN_FLIGHT_BYTES


def test_a_small_entry_proves_all_commands_before_it():
    leader = Leader()
    for blob_bytes in (MIB, MIB, 10):
        leader.submit(blob_bytes)
        leader.apply_one()
    assert leader.proved() == leader.entries[-1].address


def test_the_next_small_entry_follows_a_commit_and_proves_only_what_had_applied():
    leader = Leader()
    for committed in (0, 0, 1, 2):
        leader.engine.commit_index = committed
        leader.submit(10)
    assert (len(leader.entries), leader.proved()) == (2, 0)


def test_one_small_entry_follows_large_ones_at_once_and_does_not_prove_them():
    leader = Leader()
    for blob_bytes in (MIB, MIB, 10, 10):
        leader.submit(blob_bytes)
    assert (len(leader.entries), leader.proved()) == (3, 0)


def test_distant_brokers_have_several_small_entries_in_flight_and_each_proves_what_had_applied():
    leader = Leader()
    leader.proposer.set_round_trip(0.025)
    for _ in range(4):
        leader.submit(10)
    assert (len(leader.entries), leader.proved()) == (3, 0)
    leader.apply_one()
    assert (len(leader.entries), leader.proved()) == (4, leader.entries[0].end)


def test_between_distant_brokers_a_small_entry_follows_the_largest_at_once_and_does_not_prove_it():
    leader = Leader()
    leader.proposer.set_round_trip(0.08)
    for blob_bytes in (16 * MIB, 10, 10):
        leader.submit(blob_bytes)
    assert (len(leader.entries), leader.proved()) == (3, 0)


def test_a_short_entry_that_is_full_of_costly_commands_proves_nothing():
    leader = Leader()
    leader.submit(40 * KIB, count=3, cost=proposer.ENTRY_COST)
    assert len(leader.entries) > 1
    assert leader.proved() == 0


def test_a_short_entry_that_is_full_of_commands_proves_nothing():
    leader = Leader()
    leader.submit(0, command_bytes=KIB, count=100)
    assert len(leader.entries) > 1
    assert leader.proved() == 0


def test_large_entries_prove_all_but_what_can_be_in_flight():
    leader = Leader()
    for _ in range(15):
        leader.submit(MIB)
    for _ in range(3):
        leader.apply_one()
    assert leader.proved() == leader.log.applied.end


@pytest.mark.parametrize("kind", [COMMANDS, MEMBERS])
def test_a_no_op_is_proved_only_by_a_later_entry_of_its_leader(kind):
    leader = Leader()
    leader.submit(MIB)
    for leader.term in (2, 3):
        leader.propose([], NO_OP)
    assert leader.proved() == 0
    leader.propose([bytes(MIB)], kind)
    assert leader.proved() == leader.entries[-1].address
