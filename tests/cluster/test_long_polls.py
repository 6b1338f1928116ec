"""Waking a crowd of waiting requests."""

import trio
from trio.testing import wait_all_tasks_blocked

from mqcluster.cluster.leader.long_poll import WOKEN_AT_ONCE, LongPolls

CROWD = 10 * WOKEN_AT_ONCE


async def start_crowd(nursery, polls, woken):
    async def wait(number, scope):
        with scope:
            await polls.wait("topic", ("own", number))
            woken.append(number)

    scopes = [trio.CancelScope() for _ in range(CROWD)]
    for number, scope in enumerate(scopes):
        nursery.start_soon(wait, number, scope)
    await wait_all_tasks_blocked()
    return scopes


async def test_other_tasks_get_turns_while_a_crowd_is_woken(nursery):
    polls, woken = LongPolls(), []
    await start_crowd(nursery, polls, woken)
    polls.notify("topic")
    await trio.lowlevel.checkpoint()
    assert len(woken) <= WOKEN_AT_ONCE
    await wait_all_tasks_blocked()
    assert sorted(woken) == list(range(CROWD))


async def test_no_turn_is_lost_to_a_waiter_that_is_cancelled_or_notified_twice(nursery):
    polls = LongPolls()
    for _ in range(3):
        woken = []
        scopes = await start_crowd(nursery, polls, woken)
        for scope in scopes[0::4]:
            scope.cancel()
        polls.notify("topic")
        for number, scope in enumerate(scopes):
            polls.notify(("own", number))
            if number % 4 == 1:
                scope.cancel()
        await wait_all_tasks_blocked()
        assert set(woken) >= {number for number in range(CROWD) if number % 4 > 1}
    assert (polls._waiters, polls._waking, len(polls._to_wake)) == ({}, 0, 0)
