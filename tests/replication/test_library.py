"""The private names of pysyncobj that the engine needs, and the parts that must stay off: pickle and snapshots."""

import inspect
import re
import runpy
from itertools import count
from unittest.mock import Mock, NonCallableMock

import pytest
from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.node import Node
from simulation.script import append, applied_everywhere, elect, needs, play

from mqcluster.replication.raft import engine
from mqcluster.replication.raft.messages import unpack_message
from mqcluster.storage.records import NO_OP, make_entry

PICKLED_COMMAND_TYPES = (0, 2, 3)


class Unpickled(BaseException):
    pass


@pytest.fixture
def no_pickle(monkeypatch):
    for name in ("loads", "load", "dumps", "dump"):
        monkeypatch.setattr(f"pysyncobj.pickle.{name}", Mock(side_effect=Unpickled))


@pytest.mark.parametrize("name", engine.PRIVATE_METHODS)
def test_a_library_that_has_renamed_a_method_is_refused_at_import(monkeypatch, name):
    monkeypatch.delattr(SyncObj, name)
    with pytest.raises(ImportError, match=f"lacks {name}, so"):
        runpy.run_path(engine.__file__)


@pytest.mark.parametrize("name", engine.PRIVATE_ATTRIBUTES)
def test_a_library_that_has_renamed_an_attribute_is_refused_at_import(monkeypatch, name):
    code = SyncObj.__init__.__code__
    renamed = tuple("renamed" if used == name else used for used in code.co_names)
    monkeypatch.setattr(SyncObj.__init__, "__code__", code.replace(co_names=renamed))
    with pytest.raises(ImportError, match=f"lacks {name}, so"):
        runpy.run_path(engine.__file__)


def test_every_private_name_that_the_engine_uses_is_checked():
    subclass = inspect.getsource(engine._Guarded)
    used = set(re.findall(r"(?:def |self\.)(_[a-zA-Z]\w+)", subclass)) - {"_log"}
    used |= set(re.findall(r"_raft\.(_\w+)", inspect.getsource(engine.Engine)))
    assert used == {*engine.PRIVATE_METHODS, *engine.PRIVATE_ATTRIBUTES}


@pytest.mark.parametrize("command_type", PICKLED_COMMAND_TYPES)
def test_the_plain_library_unpickles_what_a_peer_sends(no_pickle, command_type):
    raft = SyncObj(Node("a"), [Node("b")], SyncObjConf(autoTick=False), transport=NonCallableMock())
    entries = [(bytes([command_type]) + b"from the network", 2, 1)]
    message = {"type": "append_entries", "term": 1, "commit_index": 2, "prevLogIdx": 1, "prevLogTerm": 0}
    raft._SyncObj__onMessageReceived(Node("b"), {**message, "entries": entries})
    with pytest.raises(Unpickled):
        raft.doTick()


def test_no_entry_reaches_pickle_whatever_its_first_byte_or_size(no_pickle):
    def scenario(world, a, b, c):
        elect(world, a)
        for command_type in PICKLED_COMMAND_TYPES:
            # The library takes a record's first byte for a command type. That byte belongs to the checksum.
            last = a.log.last
            entries = (make_entry(last.end, last.index + 1, last.term, NO_OP, [b"x" * size]) for size in count())
            chosen = next(entry for entry in entries if entry.record[0] == command_type)
            assert append(a, size_bytes=len(chosen.payload)).record == chosen.record
        entry = append(a, size_bytes=2 * SyncObjConf().appendEntriesBatchSizeBytes)
        world.wait_for(lambda: applied_everywhere(world, entry))

    play(scenario, 3)


def test_the_librarys_own_messages_are_not_passed_on(no_pickle):
    assert unpack_message(("append_entries", {"transmission": "finish", "data": b"."})) is None


@needs("no snapshots", "took a snapshot", size=1)
def test_the_library_takes_no_snapshot(world, a):
    world.replace("pysyncobj.serializer.Serializer.serialize", Mock(side_effect=AssertionError("took a snapshot")))
    elect(world, a)
    # Two other guards hide the applied entries from the library, and would stop a snapshot by themselves.
    raft = a.replica.engine._raft
    raft._SyncObj__getEntries = lambda *_: [a.log.applied] * 2
    world.run(SyncObjConf().logCompactionMinTime + 1)
    assert a.leading
