import gc
import sys

import pytest
import trio

from mqcluster.cli.runtime.garbage_collection import ration_full_collections


@pytest.fixture
async def crowd(nursery, autojump_clock):
    thresholds = gc.get_threshold()
    for _ in range(1100):
        nursery.start_soon(trio.sleep_forever)
    nursery.start_soon(ration_full_collections)
    await trio.sleep(0.5)
    gc.collect()
    yield
    gc.set_threshold(*thresholds)


def full_collections():
    return gc.get_stats()[2]["collections"]


async def test_objects_that_merely_grow_old_start_no_full_collection(crowd):
    before, heap = full_collections(), len(gc.get_objects())
    for _ in range(8):
        polls = [[] for _ in range(heap // 4 + 20_000)]
        del polls
        await trio.sleep(1)
    assert full_collections() == before


async def test_old_cycles_are_freed_once_the_heap_has_outgrown_the_crowd(crowd):
    blocks = sys.getallocatedblocks()
    cycles = [[] for _ in range(blocks)]
    for cycle in cycles:
        cycle.append(cycle)
    del cycles
    assert sys.getallocatedblocks() > 2 * blocks
    await trio.sleep(1)
    assert sys.getallocatedblocks() < 1.5 * blocks
