"""The fault of runs with retention: a minority that is away until what it lacks has been truncated."""

import trio

from faultsuite.nemeses.damage import find_log_start, written_end
from faultsuite.nemeses.processes import killed
from faultsuite.nemeses.scene import Layer, nemesis

_LONGEST_WAIT_S = 12  # a consumer group can hold the log for a lease
_CHECKPOINT_S = 1.5


@nemesis(Layer.PROCESS, alone=True)
async def outrun(scene):
    group = scene.group
    await group.until_whole()
    with killed(scene, scene.minority()) as names:
        end = written_end(group)

        async def is_truncated():
            return await find_log_start(group) > end

        with trio.move_on_after(_LONGEST_WAIT_S) as waiting:
            await group.retry("a truncation", is_truncated)
            await trio.sleep(_CHECKPOINT_S)
    # The next round's faults meet them while they are installing a snapshot.
    yield names + (", but the log was held" if waiting.cancelled_caught else "")
