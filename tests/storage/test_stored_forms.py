"""The identity, the watermark and a configuration have the bytes that 0.1.0 gave them, and can gain a field."""

import pytest

from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.requests.replication import CommittedEntry
from mqcluster.replication.raft.membership import Configuration, Member, unpack_configuration
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import (
    FORMAT_VERSION,
    IDENTITY_FILE,
    Identity,
    InitialMember,
    Standing,
    load_identity,
    save_identity,
)
from mqcluster.storage.sealed import seal, unseal
from mqcluster.storage.watermark import WATERMARK_FILE, read_watermark, reset_watermark

IDENTITY = Identity("a", Standing.UNSURE, "g", "default", (InitialMember("a", "a:1"),), ("a:1",), 7, "b", 9)
IDENTITY_BYTES = bytes.fromhex("2d5304012100000082018961610261676764656661756c748182616163613a318163613a3107616209")
CONFIGURATION = Configuration(4, "g", "default", (Member("a", "a:1", voter=True), Member("b", "b:1", voter=False)))
CONFIGURATION_BYTES = bytes.fromhex("8361676764656661756c748283616163613a31f583616263623a31f4")
WATERMARK_BYTES = bytes.fromhex("b6bdff5f050000001a00011170")


def test_an_identity_keeps_its_bytes(tmp_path):
    (tmp_path / IDENTITY_FILE).write_bytes(IDENTITY_BYTES)
    identity = load_identity(Disk(tmp_path))
    assert identity == IDENTITY
    assert identity.standing is Standing.UNSURE
    save_identity(Disk(tmp_path), identity)
    _, fields = unseal(IDENTITY_BYTES)
    assert (tmp_path / IDENTITY_FILE).read_bytes().startswith(seal((FORMAT_VERSION, (*fields, None))))


def test_an_identity_keeps_the_entry_that_it_lacks(tmp_path):
    _, fields = unseal(IDENTITY_BYTES)
    (tmp_path / IDENTITY_FILE).write_bytes(seal((FORMAT_VERSION, (*fields, (12, 6, 7)))))
    assert load_identity(Disk(tmp_path)).lacked_entry == CommittedEntry(log_index=12, term=6, leader_term=7)


def test_an_identity_with_a_new_field_opens(tmp_path):
    _, fields = unseal(IDENTITY_BYTES)
    (tmp_path / IDENTITY_FILE).write_bytes(seal((FORMAT_VERSION, (*fields, None, "new"))))
    assert load_identity(Disk(tmp_path)) == IDENTITY


def test_a_later_format_is_refused_by_name_whatever_it_holds(tmp_path):
    (tmp_path / IDENTITY_FILE).write_bytes(seal((FORMAT_VERSION + 1, "something else")))
    with pytest.raises(BrokerFailed, match=f"has data format {FORMAT_VERSION + 1}"):
        load_identity(Disk(tmp_path))


def test_a_configuration_keeps_its_bytes():
    assert CONFIGURATION.pack() == CONFIGURATION_BYTES
    assert unpack_configuration(4, CONFIGURATION_BYTES) == CONFIGURATION


def test_a_configuration_and_its_members_can_gain_a_field():
    group_id, group_name, members = decode(CONFIGURATION_BYTES)
    newer = (group_id, group_name, [(*member, "new") for member in members], 0, "new")
    assert unpack_configuration(4, encode(newer)) == CONFIGURATION


def test_a_watermark_keeps_its_bytes(tmp_path):
    reset_watermark(Disk(tmp_path), 70_000)
    assert (tmp_path / WATERMARK_FILE).read_bytes().rstrip(b"\0") == WATERMARK_BYTES
    assert read_watermark(Disk(tmp_path)) == 70_000
