"""What the bystander sees when nothing else happens."""

import trio

from benchmarks.stress.case import case


@case("Nothing but the bystander, for 3 s")
async def idle(scene):
    await trio.sleep(scene.bench.seconds(3))
