"""An owner that is taken for dead may be alive, and acknowledge between its blame and the move of its queue."""

from contextlib import closing

from applying import Applier

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.state.commands import CreateTopic
from mqcluster.cluster.state.commands_groups import (
    Acknowledge,
    AssignQueues,
    FailedMessage,
    FailMessages,
    JoinGroup,
    MessageCopy,
)
from mqcluster.protocol.groups import Failure, stream_of


def test_the_entry_that_retries_a_dead_owners_message_also_fences_that_owner():
    with closing(Applier()) as applier:
        consuming, stream = applier.machine.consumer_groups, stream_of(0, retries=False)
        applier.apply(CreateTopic("t", 1))
        applier.send_one("t", 0, [b"order"])
        applier.apply(JoinGroup("g", "t", "", compile_filter("tags", "*").spelling, 0))
        feed = consuming.subscriptions.find("g", "t", "")
        applier.apply(AssignQueues(feed.id, [(0, 1, "slow")]))
        assert applier.apply(Acknowledge(feed.id, "slow", [], [(0, 2, (stream, 0, 1, False))], [])) == ()
        header, payload = applier.batch("t", 0, [b"order"])
        blame = FailedMessage(
            Failure(stream, 2, 0, 1, False, "died"), MessageCopy(1, header.columns_bytes, header.size_bytes, header.crc)
        )
        applier.apply(FailMessages(feed.id, "slow", True, [blame]), blob=payload)
        assert consuming.retries_ever(feed) == 1

        assert applier.apply(Acknowledge(feed.id, "slow", [(stream, 2, (0, 1))], [], [])) == (0,)
        applier.apply(AssignQueues(feed.id, [(0, 2, "next")]))
        assert consuming.offsets.ownership(feed, 0)[:5] == ("next", 3, True, None, (1, 0))
