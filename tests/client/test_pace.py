"""How many messages a member holds beyond what its handlers have taken."""

import pytest

from mqcluster.client.consumer.intake import Demand, Pace

ONE_HANDLER = Demand(handlers=1, free_handlers=0)


def ahead_after(messages, each_s):
    pace = Pace()
    for taken_count in range(1, messages + 1):
        pace.observe(taken_count, each_s)
    return pace.ahead(ONE_HANDLER)


def test_a_member_with_slow_handlers_holds_nothing_ahead():
    assert [ahead_after(messages, each_s=0.1) for messages in (1, 2, 50)] == [0, 0, 0]


def test_one_quick_message_is_no_reason_to_hold_more():
    assert ahead_after(1, each_s=0.000_001) == 0


def test_a_new_fast_member_asks_for_about_eight_times_what_it_has_handled():
    assert ahead_after(100, each_s=0.000_001) == pytest.approx(800, rel=0.02)


@pytest.mark.parametrize("messages", [200, 2000])
def test_a_member_holds_what_it_gets_through_in_80_ms(messages):
    assert ahead_after(messages, each_s=0.000_1) == pytest.approx(800, rel=0.02)
