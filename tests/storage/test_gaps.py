"""The set of a log's gaps, against a plain set of addresses."""

import random
from itertools import groupby

import pytest

from mqcluster.storage import gaps as gaps_module
from mqcluster.storage.gaps import NO_GAPS, Gaps

END = 400


def runs_of(addresses):
    """Return sorted addresses as ranges."""
    runs = ([address for _, address in run] for _, run in groupby(enumerate(addresses), lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def check(gaps, gone, rng):
    assert {address for address in range(END + 20) if address in gaps} == gone
    assert (gaps.size_bytes, gaps.whole_from) == (len(gone), max(gone, default=-1) + 1)
    assert gaps.log_start == min(set(range(END + 20)) - gone)
    for run in runs_of(sorted(gone)):
        assert gaps.around(rng.choice(run)) == run
        assert gaps.skip(rng.choice(run)) == run.stop
    for _ in range(10):
        start, end = sorted(rng.sample(range(END + 20), 2))
        kept = [address for address in range(start, end) if address not in gone]
        inside = runs_of(sorted(gone.intersection(range(start, end))))
        assert list(gaps.kept(start, end)) == runs_of(kept)
        assert gaps.kept_bytes(start, end) == len(kept)
        assert gaps.within(start, end) == tuple(bound for run in inside for bound in (run.start, run.stop))
        assert gaps.run_end(start, end) == (inside[0].start if inside else end)
        assert (gaps.kept_bytes(end, start), gaps.within(end, start)) == (0, ())


@pytest.mark.parametrize("seed", range(10))
def test_it_answers_as_a_set_does_wherever_its_pages_end(seed, monkeypatch):
    monkeypatch.setattr(gaps_module, "_GAPS_PER_PAGE", 1 + seed % 4)
    rng = random.Random(seed)
    gaps, gone = NO_GAPS, set()
    check(gaps, gone, rng)
    for _ in range(40):
        before, gone_before = gaps, set(gone)
        bounds = []
        for _ in range(rng.randrange(4)):
            start = rng.randrange(END) if rng.random() < 0.95 else 0
            bounds += start, start + rng.choice((1, 1, 2, 3, 15))
            gone.update(range(*bounds[-2:]))
        gaps = gaps.plus(bounds)
        check(gaps, gone, rng)
        check(before, gone_before, rng)
    check(Gaps.of(gaps.within(0, 2 * END)), gone, rng)
