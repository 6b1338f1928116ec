"""A crowd of clients must neither hold up Raft's timer nor keep memory while idle."""

import time
import weakref

import trio

from mqcluster.cluster.handlers.topics import TopicHandlers
from mqcluster.cluster.server.session import Session


async def test_the_heartbeat_runs_in_the_middle_of_a_crowd(broker, client, monkeypatch):
    await client.admin.create_topic("t")
    node, beats, describe = broker._broker.service.node, [], TopicHandlers._describe

    def slowly(*arguments):
        time.sleep(0.005)
        beats.append(node.heartbeat_priority.late_at)
        return describe(*arguments)

    monkeypatch.setattr(TopicHandlers, "_describe", slowly)
    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(client.admin.topic, "t")
    assert max(map(beats.count, beats)) < 25


async def test_an_idle_connection_does_not_keep_its_last_request(client, monkeypatch):
    blobs, dispatch = [], Session._dispatch

    def watching(self, head, blob, nursery):
        if len(blob) > 100_000:
            blobs.append(weakref.ref(blob))
        return dispatch(self, head, blob, nursery)

    monkeypatch.setattr(Session, "_dispatch", watching)
    await client.send("t", bytes(200_000))
    await trio.sleep(0.1)
    assert [blob() is None for blob in blobs] == [True]
