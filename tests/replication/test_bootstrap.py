"""How empty brokers bootstrap a group, or join one."""

from contextlib import suppress
from functools import partial
from itertools import count
from random import Random

import pytest
from simulation.disk import Crash, MemoryDisk, MemoryLeaves

from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.net.handshake import Introduction
from mqcluster.replication import bootstrap, opening
from mqcluster.replication.bootstrap import decide, find_group
from mqcluster.replication.raft.membership import load_configuration, unpack_configuration
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS
from mqcluster.storage.identity import Identity, Standing
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

PEERS = ("a:1", "b:1", "c:1")


def empty(address, **changed):
    return Identity(f"id of {address}", group_name="default", peers=PEERS)._replace(**changed)


def says(address, identity, applied_index=0):
    me = identity
    return Introduction(address, me.member_id, me.group_name, me.group_id, me.peers, me.initial_members, applied_index)


def others_empty(address):
    return {peer: says(peer, empty(peer)) for peer in PEERS if peer != address}


def initial_member(address):
    return decide(empty(address), address, others_empty(address))


def answer_with(monkeypatch, surveys):
    async def survey(addresses, secret, timeout_s):
        return next(surveys)

    monkeypatch.setattr(bootstrap, "survey", survey)


def test_every_initial_member_works_out_the_same_group_whatever_the_order_of_its_peers():
    reordered = decide(empty("c:1", peers=PEERS[::-1]), "c:1", dict(reversed(others_empty("c:1").items())))
    groups = {
        (me.standing, me.group_id, me.initial_members, me.peers) for me in (*map(initial_member, PEERS), reordered)
    }
    assert len(groups) == 1
    assert (reordered.standing, reordered.peers) == (Standing.SOUND, PEERS)


def test_other_brokers_at_the_same_addresses_bootstrap_another_group():
    assert decide(empty("a:1", member_id="new"), "a:1", others_empty("a:1")).group_id != initial_member("a:1").group_id


def test_a_majority_is_not_enough_to_bootstrap():
    waiting = decide(empty("a:1"), "a:1", {**others_empty("a:1"), "c:1": "connection refused"})
    assert "c:1 (connection refused)" in waiting


@pytest.mark.parametrize("peers", [PEERS[:2], (*PEERS, "d:1")])
def test_differing_peer_lists_bootstrap_nothing(peers):
    waiting = decide(empty("a:1"), "a:1", {**others_empty("a:1"), "b:1": says("b:1", empty("b:1", peers=peers))})
    assert f"b:1 (its --peers are {','.join(peers)}; give every broker the same list)" in waiting


def test_a_late_initial_member_takes_its_place_from_one_peer():
    assert decide(
        empty("c:1"), "c:1", {"a:1": says("a:1", initial_member("a:1")), "b:1": "no answer"}
    ) == initial_member("c:1")


@pytest.mark.parametrize(("address", "member_id"), [("c:1", "wiped"), ("d:1", "new"), ("d:1", "id of c:1")])
def test_anyone_else_needs_a_snapshot_and_never_bootstraps(address, member_id):
    answers = {"a:1": says("a:1", initial_member("a:1")), "b:1": says("b:1", empty("b:1"))}
    me = decide(empty(address, member_id=member_id), address, answers)
    assert (me.standing, me.group_id) == (Standing.NEEDS_SNAPSHOT, initial_member("a:1").group_id)


def test_peers_of_two_groups_are_refused():
    answers = {
        "a:1": says("a:1", initial_member("a:1")),
        "b:1": says("b:1", initial_member("b:1")._replace(group_id="other")),
    }
    with pytest.raises(BrokerFailed, match="a:1, b:1 belong to different groups"):
        decide(empty("c:1"), "c:1", answers)


def test_a_peer_with_another_group_name_is_refused():
    with pytest.raises(BrokerFailed, match="b:1 is in broker group 'billing'"):
        decide(empty("a:1"), "a:1", {"b:1": says("b:1", empty("b:1", group_name="billing"))})


async def test_one_survey_of_empty_peers_is_not_enough_to_bootstrap(monkeypatch):
    in_group = {peer: says(peer, initial_member(peer)) for peer in PEERS[:2]}
    answer_with(monkeypatch, iter([others_empty("c:1"), in_group]))
    me = await find_group(empty("c:1", member_id="wiped"), "c:1", b"", DEFAULT_TIMEOUTS)
    assert me.standing is Standing.NEEDS_SNAPSHOT


async def test_a_busy_group_is_joined(monkeypatch):
    answer_with(monkeypatch, ({"a:1": says("a:1", initial_member("a:1"), index)} for index in range(1, 4)))
    assert (await find_group(empty("d:1"), "d:1", b"", DEFAULT_TIMEOUTS)).standing is Standing.NEEDS_SNAPSHOT


@pytest.mark.parametrize("seed", range(4))
async def test_a_power_cut_at_any_step_of_bootstrap_leaves_the_same_member(monkeypatch, seed):
    monkeypatch.setattr(opening, "Segments", partial(Segments, segment_bytes=128))
    monkeypatch.setattr(opening, "remove_state", lambda disk: setattr(disk, "leaves", MemoryLeaves()))
    monkeypatch.setattr(Store, "open", lambda disk, create=False: Store(disk.leaves, disk.leaves))
    answer_with(monkeypatch, iter(lambda: others_empty("a:1"), None))
    rng = Random(seed)
    for step in count():
        disk = MemoryDisk()
        introduced = None
        disk.steps_left = step
        with suppress(Crash):
            directory = opening.DataDirectory(disk, "a:1", PEERS, None)
            introduced = directory.identity.member_id
            await directory.open(b"")
        if disk.steps_left is not None:
            break
        disk.lose_power(rng)
        log, store = await opening.DataDirectory(disk, "a:1", PEERS, None).open(b"")
        me = log.identity
        configuration = load_configuration(store)
        assert introduced in (None, me.member_id)
        assert configuration.voters == [me.member_id, "id of b:1", "id of c:1"]
        assert me.standing >= Standing.UNSURE and me.group_id == configuration.group_id
        assert [unpack_configuration(1, entry.payload) for entry in log.segments.scan(0, log.last.end)] == [
            configuration
        ]
    assert step > 20
