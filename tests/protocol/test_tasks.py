"""The small trio helpers."""

import math

import pytest
import trio
from trio.testing import assert_no_checkpoints, wait_all_tasks_blocked

from mqcluster.protocol.util.tasks import Alarm, EagerLock


async def test_a_free_eager_lock_is_taken_without_letting_others_run():
    lock = EagerLock()
    with assert_no_checkpoints():
        async with lock:
            assert lock.is_held
    assert not lock.is_held


async def test_an_eager_lock_goes_to_its_waiters_in_turn_and_past_a_cancelled_one(nursery):
    lock = EagerLock()
    steps = []
    scopes = {name: trio.CancelScope() for name in ("first", "cancelled", "second", "newcomer")}

    async def hold(name):
        with scopes[name]:
            async with lock:
                steps.append(name)
                await trio.lowlevel.checkpoint()
                steps.append(name)

    async with lock:
        for name in ("first", "cancelled", "second"):
            nursery.start_soon(hold, name)
            await wait_all_tasks_blocked()
        scopes["cancelled"].cancel()
    await hold("newcomer")
    assert steps == ["first", "first", "second", "second", "newcomer", "newcomer"]
    assert not lock.is_held


@pytest.mark.parametrize("is_asleep", [False, True])
async def test_an_alarm_that_is_rung_ends_one_sleep(autojump_clock, is_asleep):
    alarm = Alarm()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(alarm.sleep_until, math.inf)
        if is_asleep:
            await wait_all_tasks_blocked()
        alarm.ring_by(0)
        alarm.ring_by(0)
    assert trio.current_time() == 0
    await alarm.sleep_until(5)
    assert trio.current_time() == 5
