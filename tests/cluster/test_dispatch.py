"""What a server checks of every request, from its declaration alone."""

import pytest
from msgspec.structs import replace
from samples import sample_request
from support import ask_with_blob

import mqcluster
from mqcluster.cluster.nameserver.server import open_name_server
from mqcluster.protocol.batch import NO_COLUMNS, pack_payload
from mqcluster.protocol.feature_levels import FEATURE_LEVEL
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.requests.base import OperatorRequest
from mqcluster.protocol.requests.brokers import SetDelayLevels
from mqcluster.protocol.requests.catalog import REQUESTS
from mqcluster.protocol.requests.groups import (
    DeleteGroup,
    PurgeDeadLetters,
    RedriveDeadLetters,
    RemoveMember,
    ResetGroup,
    UpdateGroup,
)
from mqcluster.protocol.requests.replication import ConfirmPiece
from mqcluster.protocol.requests.rocketmq import SendBack
from mqcluster.protocol.requests.schedules import AddSchedule, RemoveSchedule
from mqcluster.protocol.requests.sessions import Abandon, Ping
from mqcluster.protocol.requests.topics import PlaceTopic, ShrinkTopic
from mqcluster.protocol.schema import to_plain
from tests.cluster.auth.secured import session


def handled_by(broker):
    return {*broker._broker.handlers, *broker._broker.leader_term().handlers}


async def test_every_request_has_a_handler(broker, client):
    async with open_name_server("127.0.0.1:0") as name_server:
        assert handled_by(broker) | {*name_server.handlers, Ping, Abandon, ConfirmPiece} == set(REQUESTS.values())


async def test_a_request_of_a_later_feature_level_is_refused(broker, client, monkeypatch):
    async with open_name_server("127.0.0.1:0") as name_server:
        for server, declarations in ((broker, handled_by(broker)), (name_server, name_server.handlers)):
            async with session(server, None) as connection:
                for declaration in declarations:
                    with monkeypatch.context() as patch:
                        patch.setattr(declaration, "feature_level", FEATURE_LEVEL + 1)
                        connection.send((1, *to_plain(sample_request(declaration, "t"))))
                        with pytest.raises(mqcluster.Refused, match=f"request {declaration.__name__} needs .* Upgrade"):
                            await connection.reply()


async def test_a_request_with_an_empty_token_is_refused(broker, client):
    await client.admin.create_topic("t", write_queues=1, read_queues=2)
    await client.admin.update_group("g", topic="t", tags="*")
    await client.consume("t", print, group="g", broadcast="m", idle=0)
    requests = [
        UpdateGroup("g", 1, None, None, None),
        ResetGroup("g", "t", None),
        RedriveDeadLetters("g", None),
        PurgeDeadLetters("g", None),
        RemoveMember("g", "m"),
        DeleteGroup("g"),
        SetDelayLevels((1,)),
        AddSchedule("s", "t", Recurrence(every_ms=60_000), 0),
        RemoveSchedule("s"),
        ShrinkTopic("t", 1, only_check=False),
        PlaceTopic("new", Layout(1, (("default", 4),)), None),
    ]
    assert set(map(type, requests)) == {each for each in REQUESTS.values() if issubclass(each, OperatorRequest)}
    async with session(broker, None) as connection:
        for request in requests:
            blob = pack_payload([b""], NO_COLUMNS).data if isinstance(request, AddSchedule) else b""
            with pytest.raises(mqcluster.InvalidRequest, match="token is empty"):
                await ask_with_blob(connection, request, blob)
            await ask_with_blob(connection, request.with_token("a token"), blob)
        with pytest.raises(mqcluster.InvalidRequest, match="token is empty"):
            await connection.ask(replace(sample_request(SendBack, "t"), token=""))
