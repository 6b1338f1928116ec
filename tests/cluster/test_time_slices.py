"""Routine work leaves the broker idle between its slices, for as long as it can afford to."""

import pytest
import trio

from mqcluster.cluster.server.time_slices import UnhurriedSlices
from mqcluster.protocol.util.clock import Clock, use_clock
from mqcluster.replication.heartbeat_priority import HeartbeatPriority


async def test_a_round_of_routine_work_sleeps_between_slices_until_it_has_lasted_long(autojump_clock):
    async def sleep_after_a_slice_s():
        autojump_clock.jump(0.001)
        ended_at = trio.current_time()
        await slices.yield_if_over()
        return trio.current_time() - ended_at

    with use_clock(Clock(monotonic=trio.current_time)):
        slices = UnhurriedSlices(HeartbeatPriority())
    assert await sleep_after_a_slice_s() == pytest.approx(0.002)
    autojump_clock.jump(1)
    assert await sleep_after_a_slice_s() == 0
