"""A damaged state store gives the right answer or `Damaged`, never a wrong or missing row."""

import random
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqcluster.protocol.errors import Damaged
from mqcluster.storage.disk import Disk
from mqcluster.storage.leaves import STATE_FILE
from mqcluster.storage.records import Mark
from mqcluster.storage.sealed import seal, unseal
from mqcluster.storage.state import Store

PAGE_BYTES = 16384
KEYS = [bytes([number]) for number in range(120)]


class Specimen:
    """A store with a history, so that SQLite has had older versions of its rows in the file."""

    def __init__(self, folder):
        self.disk = Disk(folder)
        self.path = folder / STATE_FILE
        self.rows = {}
        rng = random.Random(1)
        with closing(Store.open(self.disk, create=True)) as store:
            for version in range(1, 9):
                for key in rng.sample(KEYS, 100):
                    size_bytes = rng.randrange(1500 if version < 7 else 400) if key != b"\7" else 20_000
                    self.rows[key] = None if rng.random() < 0.1 else (version, bytes(size_bytes))
                    store.table(b"a", object).put(key, self.rows[key])
                store.checkpoint(Mark(version, 1, version))
        self.data = self.path.read_bytes()

    def is_noticed(self, data):
        """Read `data` as the store. Every answer that comes must be right."""
        self.path.write_bytes(data)
        try:
            with closing(Store.open(self.disk)) as store:
                assert store.checkpointed == Mark(8, 1, 8)
                for key in KEYS[::4]:
                    with suppress(Damaged):
                        assert store.table(b"a", object).get(key) == self.rows.get(key)
                expected = iter(sorted(row for row in self.rows.items() if row[1]))
                for row in store.table(b"a", object).scan():
                    assert row == next(expected)
                assert next(expected, None) is None
        except Damaged:
            return True
        return False

    def flipped(self, place, mask):
        data = bytearray(self.data)
        data[place] ^= mask
        return data


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    specimen = Specimen(tmp_path_factory.mktemp("state"))
    assert not specimen.is_noticed(specimen.data)
    return specimen


def test_a_flipped_byte_is_harmless_or_noticed(specimen):
    rng = random.Random(2)
    size_bytes = len(specimen.data)
    # The file's header, and the pointers at each end of each page, are where a flip can mislead.
    places = [*range(16, 108), *(rng.randrange(size_bytes) for _ in range(200))]
    for page in range(0, size_bytes, PAGE_BYTES):
        places += [*range(page, page + 20), *range(page + PAGE_BYTES - 10, page + PAGE_BYTES)]
    assert sum(specimen.is_noticed(specimen.flipped(place, rng.randrange(1, 256))) for place in places) > 50


def test_a_pointer_to_any_other_page_is_noticed(specimen):
    """An old version of a leaf has a sound checksum, so none may be left in a page that SQLite has freed."""
    place = PAGE_BYTES + 11  # the last byte of the root page's right-most pointer
    for page in range(len(specimen.data) // PAGE_BYTES + 2):
        if mask := specimen.data[place] ^ page:
            assert specimen.is_noticed(specimen.flipped(place, mask))


def test_a_cut_file_or_a_zeroed_page_is_harmless_or_noticed(specimen):
    data = specimen.data
    starts = range(0, len(specimen.data), PAGE_BYTES)
    assert all(specimen.is_noticed(data[:start]) for start in (*starts[:3], 1, 100))
    assert sum(specimen.is_noticed(data[: start + 5000]) for start in starts) > 3
    assert sum(specimen.is_noticed(data[:at] + bytes(PAGE_BYTES) + data[at + PAGE_BYTES :]) for at in starts) > 3


def test_a_missing_file_is_damage_and_not_an_empty_store(tmp_path):
    with pytest.raises(Damaged, match="missing"):
        Store.open(Disk(tmp_path))


@given(st.lists(st.integers(0, 2**63) | st.binary(), max_size=4).map(tuple), st.integers(0), st.integers(1, 255))
def test_a_sealed_value_is_read_whole_or_not_at_all(value, place, mask):
    sealed = seal(value)
    changed = bytearray(sealed)
    changed[place % len(sealed)] ^= mask
    assert unseal(sealed) == unseal(sealed + bytes(9)) == value
    assert unseal(bytes(changed)) is unseal(sealed[: place % len(sealed)]) is unseal(bytes(len(sealed))) is None
