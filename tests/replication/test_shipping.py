"""A large send's bytes go ahead of its entry: others pass it, and it is still stored whole, once and in order."""

import math
from contextlib import AsyncExitStack
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import trio
from support import PATIENCE_S, embedded_group, find_leader, read_bodies, until

import mqcluster
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.errors import NotLeader, ProtocolError
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.replication import Backup
from mqcluster.protocol.snapshots import read_backup
from mqcluster.replication.disk_space import Use
from mqcluster.replication.raft.messages import Append, ShipmentMessage, Splice
from mqcluster.replication.shipping import pacer, shipper
from mqcluster.replication.shipping.assembler import Assembler
from mqcluster.replication.shipping.links import Shipment, ShippingLinks
from mqcluster.storage.records import Mark

BATCH = [Random(seed).randbytes(40_000) for seed in range(3)]


class Wire:
    """Takes what a leader sends, as the follower's transport does."""

    reply = None

    def __init__(self):
        self.assembler = Assembler()
        self.records = []
        self.carried_bytes = 0

    def request(self, peer, message, blob=b""):
        self.carried_bytes += len(blob)
        if isinstance(message, ShipmentMessage):
            self.assembler.take(message, blob)
        else:
            self.records.append(bytes(self.assembler.whole_records(memoryview(blob))))


@pytest.mark.parametrize("seed", range(20))
def test_records_arrive_whole_however_much_of_them_went_ahead(seed):
    rng = Random(seed)
    wire = Wire()
    links = ShippingLinks(wire)
    links.opened("peer")
    link = links.by_peer["peer"]
    link.pacer.room_bytes = lambda now: rng.choice((0, 7, 30, 200))
    log = b""
    record_ends = [0]
    for number in range(1, 9):
        shipment = Shipment(number, memoryview(rng.randbytes(100)))
        link.ship([shipment], 0)
        log += rng.randbytes(rng.randint(1, 20))
        links.placed(shipment, len(log))
        log += bytes(shipment.blob) + rng.randbytes(rng.randint(0, 20))
        record_ends.append(len(log))
    first = start = rng.choice(record_ends[:3])  # the follower may have the records before it
    for end in sorted({*rng.sample(record_ends[3:], 2), len(log)}):
        links.request("peer", Append(1, 1, Mark(0, 1, start), 0, 0), log[start:end])
        start = end
    assert b"".join(wire.records) == log[first:]
    assert wire.carried_bytes <= len(log)
    assert not link.shipped and not wire.assembler._pieces


def test_a_link_that_turns_out_fast_gets_a_partly_shipped_record_whole():
    wire = Wire()
    links = ShippingLinks(wire)
    links.opened("peer")
    link = links.by_peer["peer"]
    shipment = Shipment(1, memoryview(b"".join(BATCH)))
    link.pacer.room_bytes = lambda now: 0 if link.shipped else 100
    link.ship([shipment], 0)
    link.pacer.is_fast = True
    links.placed(shipment, 0)
    links.request("peer", Append(1, 1, Mark(0, 1, 0), 0, 0), shipment.blob)
    assert wire.records == [shipment.blob]
    assert wire.carried_bytes == 100 + len(shipment.blob)
    assert not link.shipped and not wire.assembler._pieces


def test_a_splice_without_pieces_is_refused():
    assembler = Assembler()
    assembler.take(Splice(1, 0), b"")
    with pytest.raises(ProtocolError, match="did not come"):
        assembler.whole_records(memoryview(b""))


@pytest.fixture
async def stuck(tmp_path, monkeypatch):
    """A group in which a client's batch is partly shipped, and goes on when `go` is set."""
    scene = SimpleNamespace(go=False)
    room_bytes = pacer.Pacer.room_bytes
    monkeypatch.setattr(pacer, "_FAST_BYTES_PER_S", math.inf)

    def room_for_one_piece(self, now):
        return room_bytes(self, now) if scene.go or self.next_piece_at == -math.inf else 0

    monkeypatch.setattr(pacer.Pacer, "room_bytes", room_for_one_piece)
    async with (
        embedded_group(tmp_path / "group") as scene.group,
        mqcluster.connect(scene.group.addresses) as scene.sender,
        mqcluster.connect(scene.group.addresses) as scene.other,
        trio.open_nursery() as scene.nursery,
    ):
        await scene.other.admin.create_topic("t", queues=1)
        scene.leader = await find_leader(scene.other)
        scene.node = scene.group.brokers[scene.leader]._broker.service.node
        scene.nursery.start_soon(scene.sender.send_batch, "t", BATCH)
        await until(lambda: scene.node.shipper.shipments)
        yield scene
        scene.go = True


async def until_stored(client, count):
    async def has_enough():
        return (await client.admin.topic("t")).messages >= count

    await until(has_enough)


async def test_another_clients_send_passes_and_the_senders_own_does_not(stuck, monkeypatch):
    monkeypatch.setattr(shipper, "MAX_REQUEST_BYTES", sum(map(len, BATCH)))  # so the sender is held back, too

    async def put_one_more():
        async with stuck.sender.producer() as producer:
            await producer.put("t", b"behind")

    for body in (b"passes", b"so does this"):
        with trio.fail_after(PATIENCE_S):
            await stuck.other.send("t", body)
    stuck.nursery.start_soon(put_one_more)
    await until(lambda: len(stuck.node.shipper._held) == 2)
    assert stuck.node.shipper.is_congested_for(stuck.node.shipper._held[0].origin)
    assert not stuck.node.shipper.is_congested_for("another origin")
    await stuck.other.send("t", b"and this")
    passed = [b"passes", b"so does this", b"and this"]
    assert await read_bodies(stuck.other, "t") == passed
    stuck.go = True
    await until_stored(stuck.other, 7)
    assert await read_bodies(stuck.other, "t") == [*passed, *BATCH, b"behind"]
    await stuck.group.until_level()


@pytest.mark.parametrize(("measure", "limit"), [("BYTES", 10_000), ("COST", 1)])
async def test_a_small_send_passes_a_crowd_of_bulky_ones(tmp_path, monkeypatch, measure, limit):
    monkeypatch.setattr(shipper, f"_BULKY_{measure}", limit)
    monkeypatch.setattr(shipper, f"_UNANSWERED_BULKY_{measure}", limit)
    bulky = bytes(20_000)
    async with (
        embedded_group(tmp_path / "group") as group,
        mqcluster.connect(group.addresses) as client,
        AsyncExitStack() as stack,
    ):
        await client.admin.create_topic("t", queues=1)
        senders = [await stack.enter_async_context(mqcluster.connect(group.addresses)) for _ in range(3)]
        for sender in (client, *senders):
            await sender.send("warm", b"")
        node = group.brokers[await find_leader(client)]._broker.service.node
        async with trio.open_nursery() as nursery:
            with monkeypatch.context() as stalled:
                stalled.setattr(type(node.proposer), "due", False)
                for number, sender in enumerate(senders):
                    nursery.start_soon(partial(sender.send, "t", bulky, dedup_key=str(number)))  # a key costs more
                await until(lambda: len(node.shipper._held) == 2)
                nursery.start_soon(client.send, "t", b"small")
                await until(lambda: any(b"small" in bytes(each.blob) for each in node.proposer._waiting))
        assert await read_bodies(client, "t") == [bulky, b"small", bulky, bulky]


async def test_a_follower_that_takes_no_pieces_holds_nothing_up_and_gets_the_rest_with_the_entry(stuck):
    straggler = next(iter(stuck.node.links.by_peer.values()))
    straggler.pacer.room_bytes = lambda now: 0
    stuck.go = True
    await until_stored(stuck.other, len(BATCH))
    await stuck.group.until_level()
    assert straggler in stuck.node.links.by_peer.values() and not straggler.shipped


@pytest.mark.parametrize("loss", ["a link", "the lead", "the leader"])
async def test_a_partly_shipped_batch_is_stored_once_after_the_loss_of(loss, stuck):
    if loss == "a link":
        for connection in stuck.node.transport._dialled.values():
            connection.close("cut")
    elif loss == "the lead":
        held = stuck.node.shipper._held
        done = Mock(wraps=held[0].command.done)
        held[0] = held[0]._replace(command=held[0].command._replace(done=done))
        await until(stuck.node.replica.hand_over)
        await until(lambda: not stuck.node.leading)
        assert [type(call.args[0]) for call in done.call_args_list] == [NotLeader]
        assert not any(link.shipped for link in stuck.node.links.by_peer.values())
    else:
        await stuck.group.stop(stuck.leader, abruptly=True)
    stuck.go = True
    await until_stored(stuck.other, len(BATCH))
    await stuck.sender.send("t", b"after")
    assert await read_bodies(stuck.other, "t") == [*BATCH, b"after"]


async def test_a_held_send_counts_against_the_room_on_the_disks(stuck, monkeypatch):
    node = stuck.node
    sends_end = node.log.last.end + sum(map(len, BATCH)) // 2
    with monkeypatch.context() as patch:
        patch.setattr(node.disks, "_limit", sends_end + Use.SEND.segments_left * node.log.segments.segment_bytes)
        assert not node.disks.takes_sends


async def test_a_send_passes_a_large_release_that_is_being_shipped(stuck):
    stuck.go = True
    await until_stored(stuck.other, len(BATCH))
    await stuck.sender.send_batch("t", BATCH, delay=0.3)
    stuck.go = False
    await until(lambda: stuck.node.shipper.shipments)
    await stuck.other.send("t", b"passes")
    stuck.go = True
    await until_stored(stuck.other, 2 * len(BATCH) + 1)
    assert await read_bodies(stuck.other, "t") == [*BATCH, b"passes", *BATCH]


async def test_a_snapshot_over_a_slow_link_waits_for_each_window_to_be_confirmed(broker, client, monkeypatch, tmp_path):
    monkeypatch.setattr(pacer, "_FAST_BYTES_PER_S", math.inf)
    await client.send_batch("t", BATCH * 4)
    async with connect_to(broker.address, load_credentials()) as (connection, _):
        connection.send_request(1, Backup())
        await until(lambda: broker._broker.service.node.segment_gc._pins)
        with trio.move_on_after(0.3):
            while True:
                await connection.reply()
        assert connection.arrived_bytes() < sum(map(len, BATCH))
    await client.admin.backup(tmp_path / "backup")
    with (tmp_path / "backup").open("rb") as file:
        assert b"".join(data for _, data in read_backup(file)).count(BATCH[0]) == 4


async def test_a_huge_send_is_shipped_over_fast_links_only_if_others_are_sending(group, monkeypatch):
    monkeypatch.setattr(shipper, "HUGE_BYTES", 100_000)
    async with mqcluster.connect(group.addresses) as sender, mqcluster.connect(group.addresses) as other:
        await sender.admin.create_topic("t", queues=1)
        node = group.brokers[await find_leader(sender)]._broker.service.node
        await until(lambda: len(node.links.by_peer) == 2)
        monkeypatch.setattr(pacer, "_DOUBT_S", math.inf)
        for link in node.links.by_peer.values():
            link.pacer.is_fast = True
        node.shipper._placed = placed = Mock(wraps=node.shipper._placed)
        for neighbour, shipments in ((sender, 0), (other, 1)):
            await neighbour.send("t", b"small")
            await sender.send_batch("t", BATCH)
            assert placed.call_count == shipments
        assert await read_bodies(other, "t") == [b"small", *BATCH] * 2
        await group.until_level()
