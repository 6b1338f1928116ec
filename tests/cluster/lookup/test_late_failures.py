"""A failure that a member reports after it has lost the message does not change what became of the message."""

import pytest
from support import take

from mqcluster.protocol.groups import FENCED
from tests.cluster.groups.members import bare_member, fill


@pytest.mark.parametrize(("max_retries", "outcome"), [(0, "acknowledged"), (3, "acknowledged"), (0, "purged")], ids=str)
async def test_a_late_failure_and_a_purge_leave_the_true_outcome(broker, client, max_retries, outcome):
    (receipt,) = await fill(client, 1)
    await client.admin.update_group("g", max_retries=max_retries)
    async with bare_member(broker) as former:
        await former.settle(releases=(await former.poll(1)).leased)
        epoch = former.epoch
    async with client.subscribe("t", group="g") as heir:
        (message,) = await take(heir, 1)
        if outcome == "purged":
            message.retry("for good")
        else:
            message.ack()
        await heir.commit()
        async with bare_member(broker) as former:
            assert (await former.settle([(0, epoch, 0, 1, False, "late")]))[0] == (FENCED,)
    await client.admin.purge("g")
    (progress,) = (await client.admin.show_message(receipt.id)).groups
    assert progress.state == outcome
