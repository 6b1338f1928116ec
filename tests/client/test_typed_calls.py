"""Typed requests, made of a real broker."""

import pytest
import trio

from mqcluster.protocol.errors import Refused
from mqcluster.protocol.feature_levels import FEATURE_LEVEL
from mqcluster.protocol.reports import TopicShare
from mqcluster.protocol.requests.topics import ShowTopic


class ShowTopicOfTheFuture(ShowTopic, tag=9000):
    feature_level = FEATURE_LEVEL + 1


async def test_a_reply_has_its_declared_type(client):
    await client.send("orders", b"one")
    deadline = trio.current_time() + 30
    (group,) = await client._cluster.find_groups(deadline)
    share = await group.call(ShowTopic("orders"), deadline=deadline)
    assert isinstance(share, TopicShare)
    assert share.messages == 1


async def test_a_request_that_the_leader_is_too_old_for_is_refused_by_name(client):
    deadline = trio.current_time() + 30
    (group,) = await client._cluster.find_groups(deadline)
    with pytest.raises(Refused, match=r"ShowTopicOfTheFuture needs feature level .* Upgrade the brokers"):
        await group.call(ShowTopicOfTheFuture("orders"), deadline=deadline)
