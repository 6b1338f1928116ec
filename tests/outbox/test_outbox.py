"""The outbox, its relay and the inbox, on SQLite, PostgreSQL and MariaDB."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import sqlalchemy as sa
from outbox.helpers import add, read
from sqlalchemy.orm import Session
from support import PATIENCE_S

import mqcluster
from mqcluster import blocking
from mqcluster.outbox import Inbox, Outbox
from mqcluster.outbox.store import EngineStore


def test_a_message_is_sent_whole_if_and_only_if_its_transaction_commits(engine, outbox, client, mqcluster_broker):
    with Session(engine) as session:
        outbox.add(session, "t", b"rolled back")
        session.rollback()
        key = outbox.add(session, "t", b"\0\xff", tag="é\0", keys=("k",), shard_key="s", properties={"p": "v"})
        outbox.add(session, "t", "delayed", delay=timedelta(minutes=1))
        outbox.add(session, "t", "timed", deliver_at=mqcluster_broker.now() + timedelta(minutes=2))
        session.commit()
    assert [outbox.relay_once(engine, client) for _ in range(2)] == [3, 0]
    (message,) = read(client)
    assert (message.body, message.tag, message.keys, message.shard_key) == (b"\0\xff", "é\0", ["k"], "s")
    assert message.properties == {"p": "v"} and client.send("t", b"", shard_key="s", dedup_key=key).duplicate
    for count in (2, 3):
        mqcluster_broker.advance("61s")
        assert len(read(client)) == count


def test_what_cannot_be_sent_is_refused_before_it_is_written(engine, outbox, client):
    class AsyncConnection:
        async def execute(self):
            pass

    for topic, body, options in [("a b", b"", {}), ("t", 1, {}), ("t", b"", {"delay": -1}), ("t", b"", {"tag": 1})]:
        with pytest.raises(mqcluster.InvalidRequest):
            add(engine, outbox, body, topic=topic, **options)
    for wrong in (engine, AsyncConnection()):
        with pytest.raises(mqcluster.InvalidRequest, match="run_sync"):
            outbox.add(wrong, "t", b"")
    with pytest.raises(mqcluster.InvalidRequest, match="run_sync"):
        outbox.create(AsyncConnection())
    with pytest.raises(mqcluster.InvalidRequest, match="not async"):
        outbox.relay_once(AsyncConnection(), client)
    assert outbox.relay_once(engine, client) == 0


def test_two_relays_send_each_row_once_and_keep_each_key_in_order(engine, outbox, client):
    stop = threading.Event()

    def relay():
        with blocking.connect() as own:
            Outbox().relay(engine, own, stop=stop, poll=0.001)

    with ThreadPoolExecutor(5) as pool:
        relays = [pool.submit(relay) for _ in range(2)]
        try:
            list(pool.map(lambda key: [add(engine, outbox, str(n), shard_key=key) for n in range(100)], "abc"))
            while outbox.relay_once(engine, client):
                pass
        finally:
            stop.set()
        [relay.result() for relay in relays]
    messages = read(client)
    for key in "abc":
        assert [int(message.body) for message in messages if message.shard_key == key] == list(range(100))


def test_a_slow_relay_deletes_no_row_that_it_did_not_send(engine, outbox, client, monkeypatch):
    add(engine, outbox, b"first", queue=0)
    slow, delete = Outbox(), EngineStore.delete

    def delete_late(*arguments):
        monkeypatch.setattr(EngineStore, "delete", delete)
        outbox.relay_once(engine, client)
        add(engine, outbox, b"second", queue=0)
        delete(*arguments)

    monkeypatch.setattr(EngineStore, "delete", delete_late)
    slow.relay_once(engine, client)
    outbox.relay_once(engine, client)
    assert [message.body for message in read(client)] == [b"first", b"second"]


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"], indirect=True)
def test_a_row_that_commits_after_a_later_one_is_not_skipped(engine, outbox, client):
    with engine.begin() as slow:
        outbox.add(slow, "t", b"lower id", queue=0)
        add(engine, outbox, b"higher id", queue=0)
        assert outbox.relay_once(engine, client) == 1
    assert outbox.relay_once(engine, client) == 1
    assert [message.body for message in read(client)] == [b"higher id", b"lower id"]


@pytest.mark.mqcluster(auto_create_topics=False)
def test_a_topic_that_is_refused_keeps_its_rows_and_holds_up_no_other(engine, outbox, client, caplog):
    client.admin.create_topic("t")
    add(engine, outbox, *[b""] * 500, topic="missing")
    add(engine, outbox, b"x")
    assert [outbox.relay_once(engine, client) for _ in range(2)] == [0, 1]
    assert "'missing' stay" in caplog.text
    client.admin.create_topic("missing")
    while Outbox().relay_once(engine, client):
        pass
    assert len(read(client, "missing")) == 500


@pytest.mark.mqcluster(max_body_bytes=1024)
def test_a_row_that_fails_after_its_put_stays_with_those_behind_it(engine, outbox, client):
    add(engine, outbox, b"first", bytes(2000), b"last", shard_key="k")
    outbox.relay_once(engine, client)
    with engine.connect() as connection:
        kept = connection.scalars(sa.select(outbox.table.c.body).order_by("id")).all()
    assert [message.body for message in read(client)] + kept == [b"first", bytes(2000), b"last"]


def test_the_relay_outlasts_a_pool_that_runs_out(engine, outbox, client, monkeypatch):
    stop, failures, oldest = threading.Event(), [sa.exc.TimeoutError(), None], EngineStore.oldest

    def attempt(*arguments, **options):
        if not failures:
            add(engine, outbox, b"x")
            stop.set()
        elif failure := failures.pop():
            raise failure
        return oldest(*arguments, **options)

    monkeypatch.setattr("mqcluster.relaying.relay._RETRY_S", 0)
    monkeypatch.setattr(EngineStore, "oldest", attempt)
    outbox.relay(engine, client, stop=stop, poll=0)
    assert len(read(client)) == 1


def test_the_inbox_knows_a_row_that_was_sent_again_after_the_broker_forgot_it(engine, outbox, client, mqcluster_broker):
    (inbox := Inbox()).create(engine)
    for _ in range(2):
        add(engine, outbox, b"", dedup_key="order-1")
        outbox.relay_once(engine, client)
        mqcluster_broker.advance("11m")
    client.send("t", b"", properties=read(client)[0].properties)
    first, again, plain = read(client)
    with engine.connect() as connection:
        assert inbox.first_time(connection, first, group="g")
        connection.rollback()
        assert [inbox.first_time(connection, m, group="g") for m in (first, again, plain, plain)] == [True, False] * 2
        assert inbox.first_time(connection, again, group="other")
        inbox.prune(connection, older_than=60)
        assert not inbox.first_time(connection, first, group="g")
        connection.execute(inbox.table.update().values(handled_ms=0))
        inbox.prune(connection, older_than=60)
        assert inbox.first_time(connection, first, group="g")


def test_of_two_handlers_that_race_only_one_has_an_effect(engine, client):
    (inbox := Inbox()).create(engine)
    client.send("t", b"")
    (message,) = read(client)

    def handle():
        with engine.begin() as connection:
            return inbox.first_time(connection, message, group="g")

    with ThreadPoolExecutor(1) as pool:
        with engine.begin() as connection:
            assert inbox.first_time(connection, message, group="g")
            rival = pool.submit(handle)
            threading.Event().wait(0.1)
        assert isinstance(rival.exception(), sa.exc.IntegrityError) or rival.result() is False
    assert handle() is False


def test_the_relay_command_runs_until_sigterm_and_explains_a_missing_table(engine, client):
    command = [sys.executable, "-m", "mqcluster", "relay"]
    env = os.environ | {"MQCLUSTER_DATABASE": engine.url.render_as_string(hide_password=False)}
    failed = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert failed.returncode == 1 and "mqcluster_outbox" in failed.stderr and "Outbox.create" in failed.stderr
    (outbox := Outbox()).create(engine)
    with subprocess.Popen(command, env=env) as relay, client.subscribe("t", idle=PATIENCE_S) as messages:
        add(engine, outbox, b"x")
        received = messages.receive()
        relay.terminate()
    assert relay.returncode == 0 and received[0].body == b"x"
