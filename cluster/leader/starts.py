"""Finding where a time falls in each queue of a topic. With a long backlog, that is too much for one command."""

import trio

from mqcluster.cluster.state.commands_groups import Starts
from mqcluster.cluster.state.topics import Topic
from mqcluster.storage.queues import Queues


async def offsets_at(queues: Queues, topic: Topic, time_ms: int | None) -> tuple[int, ...]:
    """Return the offset of each queue's first message that was stored at or after a time, or (None) its end."""
    offsets = []
    for queue in range(topic.queues):
        offsets.append(queues.offset_at(topic.id, queue, time_ms))
        if time_ms:
            await trio.lowlevel.checkpoint()
    return tuple(offsets)


async def find_starts(queues: Queues, topic: Topic | None, time_ms: int | None) -> Starts | None:
    """Do the searching for a command that starts subscriptions. The beginning and the end need none."""
    return Starts(topic.id, await offsets_at(queues, topic, time_ms)) if topic is not None and time_ms else None
