"""Limiting how often a server process searches its whole heap for cycles.

With about a thousand clients connected, that search stops the process for longer than an election timeout. CPython
starts it whenever enough objects have grown old, as those of every long poll do. So when there are many tasks, it runs
only if the heap has grown by more than those tasks explain. The young generations are collected as usual.
"""

import gc
import sys
from collections import deque

import trio

_PERIOD_S = 1.0
_PERIODS_REMEMBERED = 5  # a crowd that is leaving still explains the heap
_MANY_TASKS = 1000
_BLOCKS_PER_TASK = 150  # about twice what a client's tasks hold
_NEVER = 2**31 - 1


async def ration_full_collections() -> None:
    young, middle, old = gc.get_threshold()
    allowed_blocks = 2 * sys.getallocatedblocks()
    recent_counts: deque[int] = deque(maxlen=_PERIODS_REMEMBERED)
    while True:
        recent_counts.append(trio.lowlevel.current_statistics().tasks_living)
        tasks = max(recent_counts)
        gc.set_threshold(young, middle, _NEVER if tasks > _MANY_TASKS else old)
        if tasks > _MANY_TASKS and sys.getallocatedblocks() > allowed_blocks + tasks * _BLOCKS_PER_TASK:
            gc.collect()
            allowed_blocks = max(allowed_blocks, 2 * sys.getallocatedblocks() - tasks * _BLOCKS_PER_TASK)
        await trio.sleep(_PERIOD_S)
