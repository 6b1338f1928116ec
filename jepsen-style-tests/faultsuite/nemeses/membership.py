"""Brokers that join and leave, while other faults go on."""

from faultsuite.nemeses.scene import Layer, nemesis
from mqcluster.protocol.util.tasks import background


@nemesis(Layer.DATA)
async def churn(scene):
    """Add a broker, or remove one if the group has grown."""
    group = scene.group
    await group.until_whole()
    if len(group.members) == group.size:
        yield f"{scene.names([group.add()])} joins"
    else:
        leaver = scene.shuffled()[0]
        async with background() as nursery:
            nursery.start_soon(group.remove, leaver)
            yield f"{scene.names([leaver])} leaves"
            await group.until(f"{leaver} to leave", lambda: leaver not in group.members)
    await group.until_whole()
