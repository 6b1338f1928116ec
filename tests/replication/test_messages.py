"""The messages between replicas: their bounds, and what a broker does with one that is newer or malformed."""

import math
from typing import get_args

import pytest
import trio
from msgspec.structs import astuple
from support import PATIENCE_S, failing, find_leader, until

import mqcluster
from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.schema import tag_of
from mqcluster.replication.raft import messages
from mqcluster.replication.raft.messages import EntryId, PeerMessage, pack_message, unpack_message
from mqcluster.storage.records import Mark

MARK = Mark(5, 2, 900)
EXAMPLES = [
    messages.PreVote(2, 77, 2, 5, EntryId(4, 2)),
    messages.PreVoteGranted(77, unsure=True),
    messages.RequestVote(3, 2, 5),
    messages.Vote(3, unsure=False),
    messages.Append(3, 1, MARK, 4, 6),
    messages.Ack(3, 5, 900),
    messages.Reject(3, 1, MARK, Mark(1, 0, 100)),
    messages.NewerTerm(4),
    messages.TimeoutNow(3),
    messages.Ping(12.5),
    messages.Pong(12.5, 1.8e9, has_min_free=True, configuration_index=4, lists_receiver=True, log_limit=2**40),
    messages.LogStart(1, MARK),
    messages.Superseded(77),
    messages.RequestDigest(3, 5, b"q"),
    messages.Digest(5, b"q", bytes(32), b"r"),
    messages.ReplaceState(3, ("127.0.0.1:9400",)),
    messages.Piece(1),
    messages.PieceReceived(),
    messages.Splice(1, 60),
    messages.ExpectHuge(2**24),
    messages.DropPieces(1),
]
UNKNOWN = [(999, "from a later release"), ("append_entries", {"transmission": "finish"}), ()]
MALFORMED = [(6,), (6, 3, -1, 900), (6, 3, 2**63, 900), (6, "3", 5, 900), (12, (5, 2)), (10, math.nan), (10, math.inf)]


def on_the_wire(message):
    return decode(encode(pack_message(message)))


def test_every_message_has_an_example_and_a_tag_of_its_own():
    assert {type(example) for example in EXAMPLES} == set(get_args(PeerMessage))
    assert len({tag_of(type(example)) for example in EXAMPLES}) == len(EXAMPLES)


@pytest.mark.parametrize("message", EXAMPLES, ids=lambda message: type(message).__name__)
def test_a_message_arrives_as_it_was_sent_also_when_it_has_gained_fields(message):
    head = on_the_wire(message)
    assert unpack_message(head) == message
    fields = [head[0], *astuple(message)]
    newer = [(*field, "new") if hasattr(field, "_fields") else field for field in fields]
    assert unpack_message((*newer, "new")) == message


@pytest.mark.parametrize("head", MALFORMED, ids=str)
def test_a_malformed_message_is_refused(head):
    with pytest.raises(ProtocolError, match="malformed"):
        unpack_message(head)


async def leaders_link(group, client):
    """Return the leader's transport, a follower's id, and the connection that the leader has dialled to it."""
    transport = group.brokers[await find_leader(client)]._broker.service.node.transport
    await until(lambda: transport._dialled)
    peer, connection = next(iter(transport._dialled.items()))
    return transport, peer, connection


async def test_unknown_messages_are_skipped_and_the_link_stays_open(group, monkeypatch):
    async with mqcluster.connect(group.addresses) as client:
        transport, peer, connection = await leaders_link(group, client)
        answered = trio.Event()
        received = transport._listener.received

        def watch(sender, message, blob):
            if isinstance(message, messages.Pong) and message.ping_sent_at == -1:
                answered.set()
            else:
                received(sender, message, blob)

        monkeypatch.setattr(transport._listener, "received", watch)
        for head in UNKNOWN:
            connection.send(head)
        transport.request(peer, messages.Ping(-1.0))
        with trio.fail_after(PATIENCE_S):
            await answered.wait()
        assert transport._dialled[peer] is connection


async def test_a_malformed_message_closes_its_link_and_no_broker_stops(group):
    async with mqcluster.connect(group.addresses) as client:
        transport, peer, connection = await leaders_link(group, client)
        connection.send(MALFORMED[0])
        await until(lambda: transport._dialled.get(peer) not in (None, connection))
        await client.admin.create_topic("orders")
        await group.until_level()


@pytest.mark.plants_bugs
@pytest.mark.parametrize("step", ["on_ping", "on_pong"])  # on an accepted link, and on a dialled one
async def test_a_bug_in_a_links_task_ends_only_that_link(group, step):
    async with mqcluster.connect(group.addresses) as client:
        broker = group.brokers[await find_leader(client)]._broker
        service = broker.service
        with failing(service.node.health, step, times=1):
            await until(lambda: broker.supervisor.failures["connection"])
        await client.admin.create_topic("orders")
        await group.until_level()
        assert broker.service is service
