"""A group that the release's timers had stopped for good comes back. README.md says how it was stopped."""

import shutil

import pytest
from support import until

from tests.released.opening import running_brokers, unpack

DUE_AT_S = 1_798_914_553
SMALL_BATCHES = 8
KEPT_IN_EACH = 99_999
LARGE_BODY = bytes(4 * 2**20 - 1024)
# Of the first message that is kept in each batch. The last batch is the large one.
FIRST_POSITIONS = [0x1EC, 0x30FDE, 0x61DD2, 0x92BC6, 0xC39BA, 0xF47AE, 0x1255A2, 0x156396, 0x187185]


@pytest.fixture
def data_dirs(tmp_path):
    folder = tmp_path / "released"
    unpack("stopped_by_timers.tar.xz", folder)
    yield {f"127.77.81.{number}:19400": folder / f"broker-{number}" for number in (1, 2, 3)}
    shutil.rmtree(folder)


async def test_the_group_comes_back_and_releases_every_timer_once(data_dirs, clock):
    clock.set_wall(DUE_AT_S + 60)
    async with running_brokers(data_dirs) as client:

        async def nothing_waits():
            return not any(lane.waiting for lane in await client.admin.schedule_status())

        await until(nothing_waits)
        await client.send("timers", b"after")
        first_positions = []
        bodies = []
        async with client.subscribe("timers", idle=0) as subscription:
            async for message in subscription:
                if len(bodies) % KEPT_IN_EACH == 0:
                    first_positions.append(int(message.id[8:], 16))
                bodies.append(message.body)

    assert first_positions == FIRST_POSITIONS
    small_bodies = [body for batch in range(SMALL_BATCHES) for body in [b"%d" % batch] * KEPT_IN_EACH]
    assert bodies == [*small_bodies, *[LARGE_BODY] * 4, b"after"]
