"""When a server process searches its whole heap for cycles.

That search stops the process for longer than an election timeout once about a thousand clients are connected, and
CPython starts it whenever enough objects have grown old, as every long poll does. So with a crowd, it runs only when
the heap has outgrown what the crowd explains. The young generations are collected as usual.
"""

import gc
import sys

import trio

_PERIOD_S = 1.0
_CROWD_TASKS = 1000
_BLOCKS_PER_TASK = 150  # about twice what a client's tasks hold
_NEVER = 2**31 - 1


async def ration_full_collections() -> None:
    young, middle, old = gc.get_threshold()
    allowed_blocks = 2 * sys.getallocatedblocks()
    while True:
        tasks = trio.lowlevel.current_statistics().tasks_living
        gc.set_threshold(young, middle, _NEVER if tasks > _CROWD_TASKS else old)
        if tasks > _CROWD_TASKS and sys.getallocatedblocks() > allowed_blocks + tasks * _BLOCKS_PER_TASK:
            gc.collect()
            allowed_blocks = max(allowed_blocks, 2 * sys.getallocatedblocks() - tasks * _BLOCKS_PER_TASK)
        await trio.sleep(_PERIOD_S)
