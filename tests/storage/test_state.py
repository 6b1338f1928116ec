"""The state store against a dict."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mqcluster.storage.disk import Disk
from mqcluster.storage.leaves import END_KEY, STATE_FILE, Leaves
from mqcluster.storage.records import ORIGIN, Mark
from mqcluster.storage.state import Store

KEYS = [b"", *(bytes([n]) for n in range(0, 256, 15)), *(bytes([n, 0]) for n in range(0, 256, 15))]
KEYS.sort()
PREFIXES = (b"a", b"b")

keys = st.sampled_from(KEYS)
prefixes = st.sampled_from(PREFIXES)


class StoreAgainstDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.disk = Disk(Path(self.folder.name))
        self.store = Store.open(self.disk, create=True)
        self.rows, self.durable, self.durable_mark = {}, {}, ORIGIN
        self.begun = self.written = None
        self.counter = 0

    def teardown(self):
        self.store.close()
        self.folder.cleanup()

    # Values of these sizes make leaves split, empty and outgrow a page.
    @rule(prefix=prefixes, some=st.lists(keys, max_size=25) | st.just(KEYS), size=st.sampled_from([0, 900, 900, 5000]))
    def put(self, prefix, some, size):
        for key in some:
            self.counter += 1
            self.rows[prefix, key] = value = (self.counter, bytes(size)) if size else 0
            self.store.table(prefix, object).put(key, value)

    @rule(prefix=prefixes, first=st.integers(0, len(KEYS)), count=st.integers(1, 20))
    def delete(self, prefix, first, count):
        for key in KEYS[first : first + count]:
            self.rows.pop((prefix, key), None)
            self.store.table(prefix, object).delete(key)

    @rule(prefix=prefixes, low=keys, high=keys)
    def clear(self, prefix, low, high):
        self.rows = {key: value for key, value in self.rows.items() if not (prefix, low) <= key < (prefix, high)}
        self.store.table(prefix, object).clear(low, high)

    @rule(prefix=prefixes, low=keys, high=keys)
    def scan(self, prefix, low, high):
        expected = [row for row in self.expected(prefix) if low <= row[0] < high]
        assert list(self.store.table(prefix, object).scan(low, high)) == expected
        assert self.store.table(prefix, object).first(low, high) == next(iter(expected), None)

    @rule(steps=st.integers(1, 3))
    def move_the_checkpoint_on(self, steps):
        for _ in range(steps):
            if self.begun is None:
                mark = Mark(self.durable_mark.index + 1, 1, self.counter)
                self.begun = self.store.begin_checkpoint(mark), dict(self.rows), mark
            elif not self.written:
                frozen, self.durable, self.durable_mark = self.begun
                self.store.write_checkpoint(frozen)
                self.written = True
            else:
                self.store.end_checkpoint()
                assert self.store.checkpointed == self.durable_mark
                self.begun = self.written = None

    @precondition(lambda self: self.durable)
    @rule()
    def crash_and_reopen(self):
        self.store.close()
        self.store = Store.open(self.disk)
        self.rows, self.begun, self.written = dict(self.durable), None, None
        assert self.store.checkpointed == self.durable_mark

    @invariant()
    def agrees(self):
        for prefix in PREFIXES:
            table = self.store.table(prefix, object)
            assert list(table.scan()) == self.expected(prefix)
            assert [table.get(key) for key in KEYS] == [self.rows.get((prefix, key)) for key in KEYS]

    def expected(self, prefix):
        return sorted((key, value) for (table, key), value in self.rows.items() if table == prefix)


TestStoreAgainstDict = StoreAgainstDict.TestCase
TestStoreAgainstDict.settings = settings(max_examples=60, stateful_step_count=30)


@pytest.fixture
def store(tmp_path):
    """A store with more leaves than one statement inserts."""
    with closing(Store.open(Disk(tmp_path), create=True)) as store:
        for number in range(2000):
            store.table(b"a", object).put(number.to_bytes(2), bytes(900))
        store.checkpoint(Mark(1, 1, 1))
        yield store


def test_a_checkpoint_that_touches_every_leaf_keeps_every_row(store):
    table = store.table(b"a", object)
    expected = [(number.to_bytes(2), number) for number in range(2000) if number % 1500 > 20]
    for number in range(2000):
        table.put(number.to_bytes(2), number if number % 1500 > 20 else None)
    store.checkpoint(Mark(2, 1, 2))
    assert store.unsaved_rows == 0
    assert list(table.scan()) == expected


def test_a_copy_is_of_one_checkpoint_whatever_is_written_meanwhile(store, tmp_path):
    expected = list(store.table(b"a", object).scan())
    (tmp_path / "copy").mkdir()
    with (
        closing(Leaves(tmp_path / STATE_FILE)) as source,
        closing(Leaves(tmp_path / "copy" / STATE_FILE, create=True)) as target,
    ):
        source.freeze()
        key = b""
        while key != END_KEY:
            sealed, key = source.sealed_from(key, 1_000_000)
            target.copy_in(sealed)
            store.table(b"a", object).clear(b"", b"\xff")
            store.checkpoint(Mark(2, 1, 2))
    with closing(Store.open(Disk(tmp_path / "copy"))) as copy:
        assert (copy.checkpointed, list(copy.table(b"a", object).scan())) == (Mark(1, 1, 1), expected)


def test_clearing_a_reversed_range_changes_nothing(store):
    table = store.table(b"a", object)
    expected = list(table.scan())
    table.clear(b"\5", b"\1")
    assert list(table.scan()) == expected
    store.checkpoint(Mark(2, 1, 2))
    assert list(table.scan()) == expected
