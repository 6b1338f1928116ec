"""The assignment and the acknowledgement ranges, against brute force."""

from collections import Counter
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from mqcluster.cluster.leader.assignment import assign
from mqcluster.protocol.util import ranges

NAMES = st.sampled_from("abcdefg")
SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8)


@given(st.lists(st.none() | NAMES, min_size=1, max_size=20), st.lists(NAMES, min_size=1, unique=True))
def test_an_assignment_is_complete_and_balanced_and_moves_the_least(before, members):
    after = assign(before, dict.fromkeys(members, 0))
    shares = [after.count(member) for member in members]
    assert sum(shares) == len(after) == len(before)
    assert max(shares) - min(shares) <= 1
    held, (share, spare) = Counter(before), divmod(len(before), len(members))
    most_kept = max(
        sum(min(held[member], share + (member in larger)) for member in members)
        for larger in combinations(members, spare)
    )
    assert sum(old == new for old, new in zip(before, after, strict=True)) == most_kept
    assert assign(after, dict.fromkeys(members[::-1], 0)) == after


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


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 12))
def test_shares_are_even_over_several_broker_groups(queue_counts, member_count):
    totals = dict.fromkeys(map(str, range(member_count)), 0)
    for count in queue_counts:
        for owner in assign([None] * count, dict(totals)):
            totals[owner] += 1
        assert max(totals.values()) - min(totals.values()) <= 1
