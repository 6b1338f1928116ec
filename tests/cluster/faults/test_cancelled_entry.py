"""A task that is cancelled just as it opens something must still end."""

import trio

from mqcluster.protocol.util.tasks import sheltered


async def test_a_cancellation_at_any_step_of_entering_a_shelter_ends_it(autojump_clock):
    for steps in range(4):
        ended = trio.Event()

        async def enter(scope, ended=ended):
            with scope:
                async with sheltered():
                    await trio.sleep_forever()
            ended.set()

        trio.lowlevel.spawn_system_task(enter, scope := trio.CancelScope())
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        scope.cancel()
        with trio.fail_after(1):
            await ended.wait()
