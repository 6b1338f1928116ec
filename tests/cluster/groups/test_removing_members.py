"""Removing a broadcast member."""

import pytest
from support import read_all, read_bodies, take

import mqcluster
from mqcluster.cluster.handlers import groups as handlers


async def subscriptions(client):
    return {(each.topic, each.broadcast) for each in (await client.admin.group("g")).feeds}


async def test_a_member_goes_from_every_topic_with_its_retries_and_dead_letters(client, monkeypatch):
    monkeypatch.setattr(handlers, "SUBSCRIPTIONS_PER_COMMAND", 1)
    for topic in ("t", "u"):
        await client.send_batch(topic, [b"1", b"2"])
        async with client.subscribe(topic, group="g", broadcast="gone") as messages:
            dead, retried = await take(messages, 2)
            dead.reject()
            retried.retry(delay=3600)
    await read_all(client, "t", group="g")
    await read_all(client, "t", group="g", broadcast="stays")

    await client.admin.remove_member("g", "gone")
    assert await subscriptions(client) == {("t", None), ("t", "stays")}
    assert await client.admin.dead_letters("g") == []
    assert not any(lane.waiting for lane in await client.admin.schedule_status())
    assert await read_bodies(client, "t", group="g", broadcast="gone") == [b"1", b"2"]


async def test_a_running_an_unknown_or_a_nameless_member_is_refused(client):
    await client.admin.create_topic("t", 1)
    await read_all(client, "t", group="g")
    async with client.subscribe("t", group="g", broadcast="m"):
        with pytest.raises(mqcluster.Conflict, match="is running"):
            await client.admin.remove_member("g", "m")
    for group, name in (("g", "other"), ("other", "m")):
        with pytest.raises(mqcluster.NotFound, match="other"):
            await client.admin.remove_member(group, name)
    with pytest.raises(mqcluster.InvalidRequest):
        await client.admin.remove_member("g", "")
    assert await subscriptions(client) == {("t", None), ("t", "m")}
