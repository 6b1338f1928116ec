"""What a supervisor contains, and how it paces a failing task."""

import pytest
import trio

from mqcluster.protocol.errors import Damaged
from mqcluster.protocol.util.supervisor import Part, Supervisor

pytestmark = pytest.mark.plants_bugs


async def test_pauses_double_up_to_a_limit_and_are_short_again_after_a_good_run(autojump_clock):
    pauses, failed_at = [], [0.0]

    async def task():
        pauses.append(round(trio.current_time() - failed_at[-1], 3))
        if len(pauses) == 10:
            await trio.sleep(60)
        if len(pauses) <= 10:
            failed_at.append(trio.current_time())
            raise KeyError

    supervisor = Supervisor()
    await supervisor.keep_running(Part.DUTY, "a task", task)
    assert pauses == [0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0.05]
    assert supervisor.failures[Part.DUTY] == 10


def test_damage_is_passed_on_however_it_is_grouped():
    supervisor = Supervisor()
    with pytest.raises(Damaged), supervisor.containing(Part.DUTY, "a task"):
        raise Damaged
    with pytest.RaisesGroup(pytest.RaisesGroup(Damaged)), supervisor.containing(Part.DUTY, "a task"):
        raise ExceptionGroup("", [KeyError(), ExceptionGroup("", [Damaged(), KeyError()])])
    assert supervisor.failures[Part.DUTY] == 1


async def test_a_bug_during_a_cancellation_is_contained_and_the_cancellation_goes_on():
    async def fail_on_the_way_out():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    supervisor = Supervisor()
    with trio.move_on_after(0) as scope, supervisor.containing(Part.DUTY, "a task"):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_on_the_way_out)
            await trio.sleep_forever()
    assert scope.cancelled_caught and supervisor.failures[Part.DUTY] == 1
