"""The rows that hold a stream's acknowledgements: against a plain set, and what a change costs."""

import random

import pytest

from mqcluster.cluster.state import ack_tree
from mqcluster.cluster.state.ack_tree import AckTrees, InPlaceRetry
from mqcluster.protocol.util import ranges
from mqcluster.storage.disk import Disk
from mqcluster.storage.records import ORIGIN
from mqcluster.storage.state import Store

STREAM = b"stream"
NEIGHBOUR = b"strean"


@pytest.fixture
def store(tmp_path):
    store = Store.open(Disk(tmp_path), create=True)
    yield store
    store.close()


@pytest.fixture
def tiny_nodes(monkeypatch):
    """So that a few hundred offsets make a deep tree."""
    shape = {"MOST_ENTRIES": 12, "MOST_CHILDREN": 6, "FEW_ENTRIES": 4, "SMALLEST_AREA_BITS": 3, "AREA_BITS_STEP": 2}
    for name, value in shape.items():
        monkeypatch.setattr(ack_tree, f"ACK_NODE_{name}", value)


def acknowledge(trees, stream, bounds):
    trees.acknowledge(stream, bounds)
    trees.divide_if_large(stream)


def child_rows(store):
    return dict(store.scan(b"N", b"O"))


def every_other(start, holes):
    """Return bounds that leave `start` and each second offset after it unacknowledged."""
    return tuple(range(start + 1, start + 2 * holes + 1))


def offsets_in(bounds):
    return {offset for start, end in zip(bounds[::2], bounds[1::2], strict=True) for offset in range(start, end)}


def count_nodes_under(rows, node):
    children = node[2] if len(node) > 2 else ()
    return sum(1 + count_nodes_under(rows, rows[b"N" + ack_tree._key(STREAM, *child[:2])]) for child in children)


@pytest.mark.parametrize("seed", range(12))
def test_a_tree_behaves_as_a_set(store, tiny_nodes, seed):
    rng = random.Random(seed)
    trees = AckTrees(store)
    base = rng.choice([0, 1000, 2**40 - 300, 2**63 - 1000])
    offsets = range(base, base + 700)
    acked = set()
    retries = {}
    most_rows = 0
    for _ in range(250):
        start = rng.choice(offsets[:-1])
        end = min(start + rng.choice([1, 1, 2, 8, 40, 200]), offsets[-1])
        action = rng.random()
        if action < 0.6:
            near = range(start, min(start + rng.choice([4, 30, 600]), offsets.stop))
            bounds = (start, end) if action < 0.3 else sorted(rng.choices(near, k=2 * rng.randint(1, 4)))
            assert trees.acknowledge(STREAM, bounds) == len(offsets_in(bounds) - acked)
            acked |= offsets_in(bounds)
            retries = {offset: retry for offset, retry in retries.items() if offset not in acked}
        elif action < 0.8 and start not in acked:
            retries[start] = InPlaceRetry(start, rng.randrange(9), killed=False)
            trees.note_retry(STREAM, retries[start])
        elif retries.keys().isdisjoint(range(start, end)):
            trees.take_back(STREAM, start, end)
            acked -= set(range(start, end))
        trees.divide_if_large(STREAM)

        start = rng.choice(offsets)
        assert trees.first_unacked(STREAM, start) == min(set(range(start, offsets.stop + 1)) - acked)
        assert trees.count_from(STREAM, start) == sum(offset >= start for offset in acked)
        if trees.is_untouched_from(STREAM, start):
            assert max(acked | retries.keys(), default=-1) < start
        most_entries = rng.choice([1, 5, 1000])
        window = trees.window(STREAM, start, offsets.stop, most_entries)
        assert start < window.end <= offsets.stop
        assert window.end == offsets.stop or most_entries < 1000
        assert len(window.acked) <= most_entries + 1 and len(window.in_place) <= most_entries
        seen = range(start, window.end)
        assert [*window.acked] == sorted(set(window.acked)), "neighbouring ranges must merge"
        assert offsets_in(window.acked) == acked.intersection(seen)
        assert [*window.in_place] == [retries[offset] for offset in seen if offset in retries]
        rows = child_rows(store)
        assert count_nodes_under(rows, store.get(b"a" + STREAM) or ()) == len(rows), "no row may be left behind"
        most_rows = max(most_rows, len(rows))
    assert most_rows > 10
    trees.acknowledge(STREAM, (0, offsets.stop))
    trees.acknowledge(STREAM, (offsets.stop, offsets.stop + 1))
    assert trees.first_unacked(STREAM, 0) == trees.count_from(STREAM, 0) == offsets.stop + 1


@pytest.mark.parametrize("bounds", [(100_000, 100_001), (0, 150_001), (199_000, 300_000)], ids=str)
def test_an_acknowledgement_touches_few_rows_however_many_holes_there_are(store, monkeypatch, bounds):
    trees = AckTrees(store)
    holes = every_other(0, 100_000)
    for start in range(0, len(holes), 1024):
        acknowledge(trees, STREAM, holes[start : start + 1024])
    store.checkpoint(ORIGIN)
    trees._children._cache.clear()
    assert len(child_rows(store)) > 300
    reads = []
    get = store.get
    monkeypatch.setattr(store, "get", lambda key: reads.append(key) or get(key))

    newly_acked = trees.acknowledge(STREAM, bounds)
    assert trees.count_from(STREAM, 0) == 100_000 + newly_acked == ranges.size(ranges.union(holes, bounds))
    assert trees.first_unacked(STREAM, bounds[0]) == ranges.first_missing(ranges.union(holes, bounds), bounds[0])
    assert len(reads) <= 8
    assert sum(len(row[0]) for row in store._fresh.rows.values() if row) < 1500


def test_a_stream_is_one_row_again_once_its_holes_are_filled(store):
    trees = AckTrees(store)
    acknowledge(trees, STREAM, (0, 10**9, *every_other(10**9, 20_000)))
    assert child_rows(store)
    for end in range(10**9, 10**9 + 40_001, 1000):
        trees.acknowledge(STREAM, (0, end))
    assert child_rows(store) == {}
    assert store.get(b"a" + STREAM) == ((0, 10**9 + 40_000), (), ())


@pytest.mark.parametrize(
    "forget", [lambda trees: trees.restart(STREAM, 0), lambda trees: trees.delete(STREAM, NEIGHBOUR)]
)
def test_forgetting_a_stream_leaves_no_row_of_it_and_all_of_the_next(store, forget):
    trees = AckTrees(store)
    acknowledge(trees, NEIGHBOUR, every_other(0, 5000))
    neighbours_rows = child_rows(store)
    acknowledge(trees, STREAM, every_other(0, 5000))
    forget(trees)
    assert trees.count_from(STREAM, 0) == 0
    assert child_rows(store) == neighbours_rows != {}


def test_a_large_row_of_data_format_1_is_read_and_then_divided(store):
    store.put(b"a" + STREAM, (every_other(0, 50_000), ((40_000, 3, True),)))
    store.checkpoint(ORIGIN)
    trees = AckTrees(store)
    assert trees.count_from(STREAM, 0) == 50_000
    assert trees.acknowledge(STREAM, (0, 3)) == 2
    assert child_rows(store) == {}, "an entry of that format must leave the rows that it always did"
    trees.divide_if_large(STREAM)
    assert len(store.get(b"a" + STREAM)[0]) < 10
    assert trees.first_unacked(STREAM, 0) == 4
    assert trees.count_from(STREAM, 0) == 50_002
    assert trees.window(STREAM, 40_000, 40_002, 10) == ([40_001, 40_002], ((40_000, 3, True),), 40_002)
