"""How much of a nearly full disk each command may take. `replication.disk_space` has the amounts."""

from mqcluster.cluster.state.commands import DeleteTopic, Once, Relocate, ThinLog, TrimChosenQueues, TruncateLog
from mqcluster.cluster.state.commands_groups import (
    DeleteGroup,
    DeleteSubscriptions,
    FailMessages,
    PurgeDeadLetters,
    RemoveMember,
    SendBack,
)
from mqcluster.cluster.state.commands_recurring import RemoveSchedule
from mqcluster.protocol.codec import Buffer
from mqcluster.replication.disk_space import Use
from mqcluster.scheduler.state.commands import Expire

# An `Expire` finishes the deletion of a topic that has many timers.
_DELETIONS = (
    DeleteTopic,
    DeleteGroup,
    DeleteSubscriptions,
    RemoveMember,
    RemoveSchedule,
    PurgeDeadLetters,
    Expire,
    TrimChosenQueues,
    ThinLog,
    TruncateLog,
)


def use_of(command: object, blob: Buffer) -> Use:
    """Only a command that copies messages has a blob."""
    if isinstance(command, Once):
        command = command.unwrap()
    if not blob:
        return Use.DELETION if isinstance(command, _DELETIONS) else Use.BOOKKEEPING
    # The message that a dead worker had must be copied before its queue can move, and all queues move in one task.
    if isinstance(command, Relocate) or (isinstance(command, FailMessages) and command.killed):
        return Use.RELOCATION
    return Use.RETRY if isinstance(command, FailMessages | SendBack) else Use.COPY
