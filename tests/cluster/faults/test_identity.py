"""What a broker believes about itself after a bad stop."""

from contextlib import closing

from mqcluster.replication.bootstrap import write_first_entry
from mqcluster.replication.opening import DataDirectory, open_log, surviving_configuration
from mqcluster.replication.raft.membership import Configuration, Member
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import IDENTITY_FILE, Identity, Standing, identity_copies, save_identity
from mqcluster.storage.records import MEMBERS, make_entry
from mqcluster.storage.recovery import reset_watermark
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

PEERS = ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3")


def test_a_half_saved_identity_is_completed_before_it_is_acted_on(tmp_path):
    """Otherwise a power cut or a flipped bit brings the old member back, with its vote, over a new one's data."""
    disk, path = Disk(tmp_path), tmp_path / IDENTITY_FILE
    old = Identity("old", Standing.SOUND, "group", "default", peers=PEERS)
    new = old._replace(member_id="new", standing=Standing.NEEDS_SNAPSHOT)
    save_identity(disk, old)
    before = path.read_bytes()
    save_identity(disk, new)
    path.write_bytes(path.read_bytes()[: len(before) // 2] + before[len(before) // 2 :])
    assert identity_copies(disk) == [new, old]

    assert DataDirectory(disk, PEERS[0], PEERS, None).identity == new
    assert identity_copies(disk) == [new, new]


def test_a_broker_with_only_its_log_looks_for_the_latest_group_in_it(tmp_path):
    address = 0
    with closing(Segments(Disk(tmp_path), 4096)) as segments:
        for index, group_id in enumerate(["lost", "recovered"], 1):
            configuration = Configuration(index, group_id, "default", (Member("id", PEERS[index], voter=True),))
            entry = make_entry(address, index, 1, MEMBERS, [configuration.pack()])
            segments.write(address, entry.record)
            address = entry.end
        assert surviving_configuration(segments) == configuration


def test_a_founder_that_has_just_gained_peers_rejoins_them_after_losing_entries(tmp_path):
    """Its checkpoint still says that it is alone."""
    disk = Disk(tmp_path)
    me = Identity("a", Standing.SOUND, "group", "default", initial_members=(("a", PEERS[0]),))
    members = tuple(Member(name, address, voter=True) for name, address in zip("abc", PEERS, strict=True))
    with closing(Segments(disk, 4096)) as segments, closing(Store.open(disk, create=True)) as store:
        write_first_entry(segments, store, me)
        grown = make_entry(
            store.checkpointed.end, 2, 1, MEMBERS, [Configuration(2, "group", "default", members).pack()]
        )
        segments.write(grown.address, grown.record)
        reset_watermark(disk, grown.end + 100)
        with closing(open_log(segments, store, me)) as log:
            assert log.identity.member_id != me.member_id
