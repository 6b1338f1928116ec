"""A broker may be stopped while a checkpoint waits for space, and then writes a last one."""

from contextlib import closing

from mqcluster.storage.disk import Disk
from mqcluster.storage.records import Mark
from mqcluster.storage.state import Store


def test_a_last_checkpoint_holds_the_rows_of_one_that_was_never_written(tmp_path):
    disk = Disk(tmp_path)
    with closing(Store.open(disk, create=True)) as store:
        store.put(b"earlier", 1)
        store.put(b"both", 1)
        store.begin_checkpoint(Mark(1, 1, 100))
        store.put(b"both", 2)
        store.checkpoint(Mark(2, 1, 200))
    with closing(Store.open(disk)) as store:
        assert (store.get(b"earlier"), store.get(b"both"), store.checkpointed.index) == (1, 2, 2)
