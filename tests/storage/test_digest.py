"""The digest of the state depends on what the rows mean, and on nothing else."""

from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.schema import Struct
from mqcluster.storage.digest import SLICE_BYTES, SLICE_ROWS, digest_slice
from mqcluster.storage.disk import Disk
from mqcluster.storage.leaves import END_KEY
from mqcluster.storage.records import Mark
from mqcluster.storage.state import Store

ROWS = {b"a" + number.to_bytes(4): (number, "text", b"bytes") for number in range(3 * SLICE_ROWS)}


@pytest.fixture
def new_store(tmp_path_factory):
    with ExitStack() as stack:

        def new_store(rows):
            store = stack.enter_context(closing(Store.open(Disk(tmp_path_factory.mktemp("store")), create=True)))
            for key, row in rows.items():
                store.put(key, row)
            return store

        yield new_store


def slices(store):
    found = [digest_slice(store, b"")]
    while found[-1].next_key != END_KEY:
        found.append(digest_slice(store, found[-1].next_key))
    return found


def test_leaves_and_checkpoints_make_no_difference(new_store):
    in_memory = new_store(ROWS)
    saved_at_once = new_store(ROWS)
    saved_at_once.checkpoint(Mark(7, 1, 700))
    churned = new_store({b"b" + key: bytes(300) for key in ROWS})
    for number, (key, row) in enumerate(reversed(ROWS.items())):
        churned.put(key, list(row))
        if number % 400 == 0:
            churned.checkpoint(Mark(number + 1, 1, 100))
    churned.clear(b"b", b"c")
    churned.begin_checkpoint(Mark(5000, 1, 100))
    assert slices(in_memory) == slices(saved_at_once) == slices(churned)


@pytest.mark.parametrize("key", [b"\0front", min(ROWS), sorted(ROWS)[SLICE_ROWS], max(ROWS), b"z"])
def test_any_row_makes_a_difference(new_store, key):
    with_other_row = slices(new_store(ROWS | {key: 1}))
    assert with_other_row != slices(new_store(ROWS))
    assert with_other_row != slices(new_store(ROWS | {key: None}))


def test_a_slice_is_bounded_in_rows_and_in_bytes(new_store):
    assert len(slices(new_store(ROWS))) == 3
    assert len(slices(new_store({bytes([key]): bytes(SLICE_BYTES // 2) for key in range(10)}))) == 5


class Inner(NamedTuple):
    number: int
    added: tuple[int, ...] = ()


class Outer(Struct):
    items: tuple[Inner, ...]
    maybe: Inner | None = None
    added: int = 0


def test_a_field_that_a_later_version_added_counts_only_if_it_is_set(new_store):
    def digest_of(row, declared=Outer):
        store = new_store({b"ok": row})
        store.table(b"o", declared)
        return slices(store)

    by_the_older_version = digest_of((((1,),), (2,)), declared=object)
    assert digest_of((((1,),), (2,))) == by_the_older_version
    assert digest_of((((1, ()),), (2, ()), 0)) == by_the_older_version
    for other in ((((1, (5,)),), (2,)), (((1,),), (2, (5,))), (((1,),), (2,), 5), (((1,),),), "not a row"):
        assert digest_of(other) != by_the_older_version


def test_a_refusal_counts_the_same_as_a_text_and_as_a_code(new_store):
    def digest_of(batch_result):
        store = new_store({b"p" + bytes(8): (1, False, 1000, ((batch_result,),), "user")})
        Machine(store)  # which declares the tables
        return slices(store)

    refused = digest_of(("no-topic", ("orders",)))
    assert digest_of(("NotFound", "there is no topic 'orders'")) == refused
    assert digest_of((100, 1, 0, 0, None, None, False)) != refused


def test_a_slice_behind_many_large_rows_that_were_just_deleted_waits_for_the_next_checkpoint(new_store):
    large_rows = {b"A" + number.to_bytes(4): bytes(4000) for number in range(3 * SLICE_ROWS)}
    store = new_store(large_rows | ROWS)
    store.checkpoint(Mark(1, 1, 1))
    for key in large_rows:
        store.put(key, None)
    assert digest_slice(store, b"") is None
    store.checkpoint(Mark(2, 1, 2))
    assert slices(store) == slices(new_store(ROWS))
