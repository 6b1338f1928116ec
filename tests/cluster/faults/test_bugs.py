"""A bug ends only the request or the task that met it, unless it is in apply."""

import errno
from contextlib import closing, suppress

import pytest
import trio
from faultsuite.nemeses.damage import flip_bit
from support import PATIENCE_S, failing, find_leader, lone_broker, read_bodies, take, until, until_all_follow

import mqcluster
from mqcluster.cluster.handlers.any_broker import AnyBrokerHandlers
from mqcluster.cluster.handlers.send_checks import SendCheck
from mqcluster.cluster.handlers.topics import TopicHandlers
from mqcluster.cluster.leader.long_poll import LongPolls
from mqcluster.cluster.leader.retention.expiry import Expiry
from mqcluster.cluster.leader.sharing.roster_writer import RosterWriter
from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.nameserver.registrar import Registrar
from mqcluster.cluster.nameserver.registry import Registry
from mqcluster.cluster.nameserver.server import open_name_server
from mqcluster.cluster.server.session import Session
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.stats.collector import StatisticsCollector
from mqcluster.protocol.requests.name_server import ListRoutes
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.util.tasks import background
from mqcluster.replication.repair import Repairer
from mqcluster.scheduler.leader import timers
from mqcluster.storage.disk import Disk
from mqcluster.storage.state import Store
from mqcluster.storage.watermark import WATERMARK_FILE
from tests.cluster.auth.secured import session

pytestmark = pytest.mark.plants_bugs


def failures(server):
    return {str(part): count for part, count in server.supervisor.failures.items() if count}


async def test_a_handlers_bug_ends_one_request_and_is_not_repeated_at_any_broker(group, caplog):
    async with mqcluster.connect(group.addresses) as client:
        await client.send("t", b"before", queue=0)
        (before,) = await client.admin.status()
        with failing(TopicHandlers, "_describe") as calls, pytest.raises(mqcluster.InternalError) as raised:
            await client.admin.topic("t")
        await client.send("t", b"after", queue=0)
        assert await read_bodies(client, "t") == [b"before", b"after"]
        assert (await client.admin.status())[0].term == before.term
    assert len(calls) == 1
    assert [found for each in group.brokers.values() if (found := failures(each._broker))] == [{"request": 1}]
    assert "ShowTopic" in str(raised.value) and "a planted bug" not in str(raised.value)
    assert "the request ShowTopic failed" in caplog.text and "a planted bug" in caplog.text


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_bug_before_or_after_a_send_is_stored_leaves_its_outcome_unknown(broker, client, is_stored):
    await client.send("t", b"before", queue=0)
    latency = broker._broker.service._shared.counters.send_latency
    place = (latency, "observe") if is_stored else (SendCheck, "step")
    with failing(*place), pytest.raises(mqcluster.UnknownOutcome, match="Send failed inside the server"):
        await client.send("t", b"unlucky", queue=0)
    await client.send("t", b"after", queue=0)
    assert await read_bodies(client, "t") == [b"before", *[b"unlucky"] * is_stored, b"after"]
    assert failures(broker._broker) == {"request": 1}


async def test_a_name_servers_bug_ends_one_request():
    async with open_name_server("127.0.0.1:0") as server, session(server, None) as connection:
        with failing(Registry, "routes_after"), pytest.raises(mqcluster.InternalError):
            await connection.ask(ListRoutes(None))
        assert (await connection.ask(ListRoutes(None))).rows == ()
        assert failures(server) == {"request": 1}


async def test_a_bug_outside_any_request_ends_one_connection(broker, client):
    with failing(Session, "serve", times=1):
        async with mqcluster.connect(broker.address) as newcomer:
            await newcomer.send("t", b"")
    assert failures(broker._broker) == {"connection": 1}


async def test_a_client_whose_watch_fails_connects_again(broker, client):
    handlers = broker._broker.handlers
    with failing(AnyBrokerHandlers, "watch", times=1):
        handlers[Watch] = handlers[Watch]._replace(run=AnyBrokerHandlers(broker._broker).watch)
        async with mqcluster.connect(broker.address, timeout=PATIENCE_S) as newcomer:
            await newcomer.send("t", b"")
    assert failures(broker._broker) == {"request": 1}


async def test_a_duty_that_fails_holds_up_no_other_and_is_started_again(tmp_path, caplog):
    with failing(Expiry, "_expire_once") as calls:
        async with lone_broker(tmp_path / "broker") as broker, broker.client.subscribe("t", group="g") as messages:
            with failing(timers, "plan_release", times=2):
                await broker.client.send("t", b"due", delay=0.01)
                assert (await take(messages, 1))[0].body == b"due"
            await until(lambda: len(calls) >= 3)
            assert failures(broker._broker) == {"duty": len(calls) + 2}
    assert caplog.text.count("the duty expire_when_due failed") == 1


async def test_a_group_whose_dead_member_cannot_be_blamed_holds_up_no_group(broker, client, monkeypatch):
    monkeypatch.setattr("mqcluster.protocol.util.supervisor._FIRST_PAUSE_S", 3600)  # had the whole duty failed
    handled = []
    await client.send("t", b"")
    with failing(RosterWriter, "_blame_trial"), suppress(RuntimeError):
        async with client.subscribe("t", group="a") as messages:
            await take(messages, 1)
            raise RuntimeError("its worker dies")
    assert failures(broker._broker) == {"duty": 1}
    async with background() as nursery:
        nursery.start_soon(lambda: client.consume("t", lambda message: handled.append("b"), group="b"))
        await until(lambda: handled == ["b"])
        nursery.start_soon(lambda: client.consume("t", lambda message: handled.append("a"), group="a"))
        await until(lambda: handled == ["b", "a"])


async def test_an_effect_that_fails_is_acted_on_later(broker, client):
    await client.admin.create_topic("t", 1)
    async with client.subscribe("t") as messages:
        await client.send("t", b"first")
        await take(messages, 1)
        with failing(LongPolls, "notify", times=3):
            await client.send("t", b"second")
            with trio.fail_after(10):  # the poll would end by itself later than this
                assert (await anext(messages)).body == b"second"
            await until(lambda: failures(broker._broker) == {"effect": 3})


async def test_a_failing_index_fails_only_look_ups_and_then_has_each_message_once(broker, client):
    async def add_and_fail(index, table, entry, add=Index._add):
        await add(index, table, entry)
        if table.entries:
            table.end = entry.address  # as if it had stopped just short of the end
            raise ZeroDivisionError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Index, "_add", add_and_fail)
        receipt = await client.send("t", b"", keys=["k"])
        with pytest.raises(mqcluster.InternalError):
            await client.admin.find_messages("t", "k")
        second = await client.send("t", b"", keys=["k"])
    assert [story.message.id for story in await client.admin.find_messages("t", "k")] == [receipt.id, second.id]
    assert failures(broker._broker)["index"]
    assert broker._broker.service.index._table.entries == 2


async def test_damage_that_the_index_meets_sends_a_look_up_to_the_next_leader(group):
    async with mqcluster.connect(group.addresses) as client:
        await until_all_follow(client)
        leader = group.brokers[await find_leader(client)]._broker.service.index
        advance = Index._advance

        async def meet_damage(index, goal):
            if index is leader and index._wanted:
                raise mqcluster.Damaged("the state store is damaged")
            if index is not leader:
                await advance(index, goal)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Index, "_advance", meet_damage)
            receipt = await client.send("t", b"", keys=["k"])
            assert [story.message.id for story in await client.admin.find_messages("t", "k")] == [receipt.id]


async def test_failing_statistics_fail_only_those_who_ask_for_them(broker, client):
    await client.send("t", b"")
    with failing(StatisticsCollector, "_count_topics", times=1), pytest.raises(mqcluster.InternalError):
        await broker._broker.summary()
    assert (await broker._broker.summary()).totals.messages == 1
    assert failures(broker._broker) == {"statistics": 1}


async def test_a_failing_scrub_and_registrar_are_started_again(tmp_path):
    with failing(Repairer, "scrub", times=2) as scrubs, failing(Registrar, "_send_topics", times=2):
        async with (
            open_name_server("127.0.0.1:0") as name_server,
            lone_broker(tmp_path / "broker", namesrv=name_server.address) as broker,
        ):
            await broker.client.send("t", b"")
            await until(lambda: len(scrubs) == 3 and name_server.registry.routes_after(None))
            assert failures(broker._broker) == {"scrub": 2, "registrar": 2}


async def test_a_bug_in_apply_stops_the_broker_though_a_request_ran_it_and_saves_no_checkpoint(tmp_path):
    with pytest.RaisesGroup(ZeroDivisionError, flatten_subgroups=True, allow_unwrapped=True):
        async with mqcluster.embed(tmp_path, listen="127.0.0.1:0") as broker:
            await broker.client.send("t", b"x")
            node = broker._broker.service.node
            checkpointed = node.store.checkpointed
            with failing(Machine, "apply_in_pieces", times=1), trio.fail_after(PATIENCE_S):
                # As on a fast disk, the sync is over in time for the handler's own call to apply the entry.
                collect = node._writer.collect
                node._writer.collect = lambda wait_s: collect(PATIENCE_S)
                node._slow_syncs = 0
                await broker.client.send("t", b"y")
    assert failures(broker._broker) == {}
    with closing(Store.open(Disk(tmp_path))) as store:
        assert store.checkpointed == checkpointed


async def test_a_failed_sync_in_a_scrub_stops_the_broker(tmp_path):
    with pytest.raises(mqcluster.BrokerFailed, match="cannot sync the watermark"):
        async with mqcluster.embed(tmp_path, listen="127.0.0.1:0") as broker:
            await broker.client.send("t", b"x")
            flip_bit(tmp_path / WATERMARK_FILE, 0)
            watermark = broker._broker.service.node.log.watermark
            with failing(watermark, "sync", error=OSError(errno.EIO, "Input/output error")):
                await broker.client.admin.scrub()
