"""Recurring and delayed messages in a cluster of several broker groups."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import mqcluster
from tests.scheduler.test_listing import in_pages


async def homes(client):
    return [(info.name, info.broker_group) for info in await client.admin.schedules()]


async def test_one_broker_group_has_a_schedule_and_adding_it_again_moves_it(wide):
    for name in "ab":
        await wide.admin.create_topic(f"in-{name}", broker_group=name)
    for name in "aba":
        await wide.admin.add_schedule("s", f"in-{name}", "", every=3600)
        assert await homes(wide) == [("s", name)]
    await wide.admin.remove_schedule("s")
    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(lambda topic=f"in-{name}": wide.admin.add_schedule("s", topic, "", every=3600))
    assert len(await homes(wide)) == 1


async def test_a_topic_does_not_leave_the_broker_group_that_has_its_schedule(wide):
    home = (await wide.admin.add_schedule("s", "t", "", every=3600)).broker_group
    await wide.admin.update_topic("t", write_queues=0, broker_group=home)
    with pytest.raises(mqcluster.Conflict, match="has its schedule 's'"):
        await wide.admin.update_topic("t", read_queues=0, broker_group=home)
    assert (await wide.admin.add_schedule("s", "t", "", every=3600)).broker_group != home
    await wide.admin.update_topic("t", read_queues=0, broker_group=home)


async def test_pages_of_delayed_messages_go_through_every_broker_group(wide):
    start = datetime.now(UTC) + timedelta(hours=1)
    sent = []
    for seconds in (0, 1):
        for name in "ab":
            at = start + timedelta(seconds=seconds)
            sent += await wide.send_batch("t", ["", "", ""], deliver_at=at, broker_group=name)
    assert [message.id for message in await in_pages(wide, 2)] == [receipt.id for receipt in sent]
