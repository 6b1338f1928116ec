"""The group's time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqcluster.replication.clock import GroupClock

WALL = 1_000_000.0  # the true time when the monotonic clock read zero
VOTERS = "abc"


def hear(clock, now, round_trip_s=0.0, **errors_s):
    for member, error_s in errors_s.items():
        clock.observe(member, WALL + now - round_trip_s / 2 + error_s, now - round_trip_s, now)
    clock.recompute(VOTERS, now)


def error_bounds_s(clock, now):
    return pytest.approx(
        (clock.earliest_ms(now) / 1000 - WALL - now, clock.latest_ms(now) / 1000 - WALL - now), abs=0.003
    )


def test_the_time_is_unknown_until_a_majority_of_voters_has_answered():
    clock = GroupClock()
    hear(clock, 10, a=0, learner=0)
    assert not clock.known
    assert clock.skew_ms("a") is None
    hear(clock, 10, b=0)
    assert clock.known


@given(st.sampled_from([3, 5, 7]), st.data())
def test_a_minority_of_wrong_clocks_never_moves_the_bounds_past_the_true_time(size, data):
    wrong = data.draw(st.lists(st.floats(-1e5, 1e5), max_size=size // 2))
    clock = GroupClock()
    voters = [str(number) for number in range(size)]
    silent = data.draw(st.sets(st.sampled_from(voters), max_size=size // 2))
    slowest_s = 0.05
    for voter, error_s in zip(voters, wrong + [0] * size, strict=False):
        before_s, after_s = data.draw(st.tuples(*[st.floats(0, slowest_s)] * 2))
        if voter not in silent:
            clock.observe(voter, WALL + 10 - after_s + error_s, 10 - after_s - before_s, 10)
    clock.recompute(voters, 10)
    true_ms = (WALL + 10) * 1000
    assert clock.earliest_ms(10) <= true_ms <= clock.latest_ms(10)
    if not silent:
        assert clock.latest_ms(10) - clock.earliest_ms(10) <= 2 * slowest_s * 1000 + 2


@pytest.mark.parametrize("step_s", [3600, -3600])
def test_one_clock_that_steps_changes_nothing_and_shows_as_skew(step_s):
    clock = GroupClock()
    hear(clock, 10, a=0, b=0, c=0)
    hear(clock, 11, a=step_s, b=0, c=0)
    assert error_bounds_s(clock, 11) == (0, 0)
    assert [clock.skew_ms(member) for member in VOTERS] == [step_s * 1000, 0, 0]


def test_the_time_follows_a_majority_that_steps():
    clock = GroupClock()
    hear(clock, 10, a=0, b=0, c=0)
    hear(clock, 11, a=60, b=60, c=0)
    assert error_bounds_s(clock, 11) == (60, 60)
    assert clock.seconds_until((WALL + 100) * 1000, 11) == pytest.approx(29)


def test_a_member_that_is_down_still_outvotes_a_wrong_clock():
    clock = GroupClock()
    hear(clock, 10, a=0, b=0, c=0)
    hear(clock, 100, a=0, b=-3600)
    assert error_bounds_s(clock, 100) == (0, 0)


def test_a_silent_wrong_clock_does_not_join_a_later_one():
    clock = GroupClock()
    hear(clock, 10, a=0, b=0, c=3600)
    hear(clock, 12, a=0, b=3600)
    assert error_bounds_s(clock, 12) == (0, 3600)


def test_a_slow_answer_does_not_widen_what_a_fast_one_showed():
    clock = GroupClock()
    hear(clock, 10, a=0, b=0, c=0)
    hear(clock, 11, round_trip_s=0.8, a=0, b=0, c=0)
    assert error_bounds_s(clock, 11) == (0, 0)


def test_without_a_majority_the_last_answer_runs_on():
    clock = GroupClock()
    hear(clock, 10, a=5, b=5, c=5)
    hear(clock, 1000, a=900)
    assert error_bounds_s(clock, 1000) == (5, 5)
