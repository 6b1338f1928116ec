"""Ranges of offsets, against brute force."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from mqcluster.protocol.util import ranges

SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8)


def build(spans):
    bounds = []
    for span in spans:
        ranges.add_range(bounds, *span)
    return bounds, {offset for span in spans for offset in range(*span)}


@given(SPANS, SPANS, st.integers(0, 45), st.integers(0, 45))
def test_ranges_behave_as_a_set(some, others, start, end):
    (first, first_set), (second, second_set) = build(some), build(others)
    bounds, model = ranges.union(first, second), first_set | second_set
    assert list(bounds) == sorted(set(bounds)), "neighbouring ranges must merge"
    assert {offset for offset in range(50) if ranges.contains(bounds, offset)} == model
    assert ranges.size(bounds) == len(model)
    assert ranges.first_missing(bounds, start) == min(set(range(start, 50)) - model)
    gaps = [offset for gap in ranges.missing(bounds, start, end) for offset in gap]
    assert gaps == sorted(set(range(start, end)) - model)
    if start < end:
        part = set(range(start, end))
        for cut, expected in ((ranges.clip, model & part), (ranges.without, model - part)):
            assert list(cut(bounds, start, end)) == build([(offset, offset + 1) for offset in expected])[0]


@given(SPANS, SPANS, st.booleans())
def test_two_sets_of_ranges_combine_as_sets(some, others, in_place):
    (first, first_set), (second, second_set) = build(some), build(others)
    both, only_first = (
        build([(n, n + 1) for n in each])[0] for each in (first_set & second_set, first_set - second_set)
    )
    assert ranges.intersection(first, second) == both
    assert ranges.difference(first, second) == only_first
    assert ranges.of_offsets(sorted(first_set)) == first
    with patch.object(ranges, "_MOST_BOUNDS_IN_PLACE", 100 if in_place else 0):
        ranges.remove_all(first, second)
    assert first == only_first
