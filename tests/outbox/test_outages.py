"""The relay outlasts what passes, and fails on what will not."""

import os
import subprocess
import sys
import time

import sqlalchemy as sa
from outbox.helpers import add, count_rows, execute, only_on, read, read_bodies, relaying, wait_until
from support import PATIENCE_S

import mqcluster
from mqcluster import blocking
from mqcluster.protocol.errors import GroupReplaced
from mqcluster.protocol.net.address import free_addresses


def set_read_only(engine, read_only):
    """Like a failover, this applies to the connections that are made from now on."""
    if engine.name == "postgresql":
        change = f"ALTER DATABASE {engine.url.database} SET default_transaction_read_only = {read_only}"
        execute(engine, "SET TRANSACTION READ WRITE", change)
    else:
        execute(engine, f"SET GLOBAL tx_read_only = {read_only}")


@only_on("postgresql", "mariadb")
def test_the_relay_outlasts_a_read_only_database_and_repeats_nothing(
    engine, other_engine, outbox, mqcluster_broker, quick_retries, caplog
):
    client, relays_engine, failures = mqcluster_broker.client, other_engine(), []
    sa.event.listen(relays_engine, "handle_error", failures.append)
    add(engine, outbox, b"x")
    set_read_only(engine, True)
    with relaying(outbox, relays_engine, client) as relay:
        try:
            wait_until(lambda: failures)
            mqcluster_broker.advance("11m")  # the broker would now store a repeat
            failures.clear()
            wait_until(lambda: len(failures) >= 2 or relay.done())
        finally:
            set_read_only(engine, False)
        wait_until(lambda: "database works again" in caplog.text or relay.done())
    assert relay.result() is None and count_rows(engine, outbox.table) == 0
    assert read_bodies(client) == [b"x"]
    assert caplog.text.count("cannot use the outbox's database") == 1


@only_on("sqlite")
def test_the_relay_can_start_while_the_database_is_locked(engine, other_engine, outbox, client, quick_retries, caplog):
    add(engine, outbox, b"x")
    with engine.connect() as locker:
        locker.exec_driver_sql("BEGIN EXCLUSIVE")
        with relaying(outbox, other_engine(connect_args={"timeout": 0}), client) as relay:
            wait_until(lambda: "database is locked" in caplog.text or relay.done())
            locker.rollback()
            wait_until(lambda: count_rows(engine, outbox.table) == 0 or relay.done())
    assert relay.result() is None and read_bodies(client) == [b"x"]


@only_on("postgresql")
def test_the_relay_outlasts_a_database_that_turns_it_away(engine, postgresql, outbox, client, quick_retries, caplog):
    server, name = sa.create_engine(postgresql, poolclass=sa.NullPool), engine.url.database
    add(engine, outbox, b"1", queue=0)
    with relaying(outbox, engine, client) as relay:
        wait_until(lambda: count_rows(engine, outbox.table) == 0)
        execute(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        execute(server, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
        wait_until(lambda: "cannot use the outbox's database" in caplog.text)
        execute(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        wait_until(lambda: "database works again" in caplog.text)
        add(engine, outbox, b"2", queue=0)
        wait_until(lambda: count_rows(engine, outbox.table) == 0)
    assert relay.result() is None and read_bodies(client) == [b"1", b"2"]


def test_the_relay_fails_when_its_table_is_dropped(engine, outbox, client):
    add(engine, outbox, b"x")
    with relaying(outbox, engine, client) as relay:
        wait_until(lambda: count_rows(engine, outbox.table) == 0)
        outbox.table.drop(engine)
        assert "mqcluster_outbox" in str(relay.exception(PATIENCE_S))


@only_on("postgresql", "mariadb")
def test_the_relay_fails_on_a_database_that_it_has_never_reached(engine, outbox, client):
    with relaying(outbox, sa.create_engine(engine.url.set(database="misspelt")), client) as relay:
        assert "misspelt" in str(relay.exception(PATIENCE_S))


@only_on("mariadb")
def test_the_relay_sends_nothing_uncommitted_whatever_its_isolation_level(engine, other_engine, outbox, client):
    with engine.connect() as connection:
        outbox.add(connection, "t", b"never committed")
        dirty = other_engine(
            isolation_level="READ UNCOMMITTED", connect_args={"init_command": "SET innodb_lock_wait_timeout = 1"}
        )
        assert outbox.relay_once(dirty, client) == 0


@only_on("sqlite")
def test_the_relay_logs_an_outage_of_the_brokers_and_its_end(engine, outbox, mqcluster_broker, quick_retries, caplog):
    with blocking.connect(timeout=1) as client, relaying(outbox, engine, client) as relay:
        mqcluster_broker.kill_leader()
        add(engine, outbox, b"x")
        wait_until(lambda: "rows for topic 't' stay" in caplog.text)
        mqcluster_broker.restart()
        wait_until(lambda: "rows for topic 't' are being sent again" in caplog.text)
    assert relay.result() is None and len(read(mqcluster_broker.client)) == 1


@only_on("sqlite")
def test_topics_that_fail_slowly_do_not_starve_the_others(engine, outbox, client, quick_retries, monkeypatch):
    put = blocking.Producer.put

    def put_or_time_out(producer, topic, *arguments, **options):
        if topic != "t":
            time.sleep(0.2)
            raise mqcluster.Unavailable("its broker group is down")
        return put(producer, topic, *arguments, **options)

    monkeypatch.setattr(blocking.Producer, "put", put_or_time_out)
    for topic in ("a", "b"):
        add(engine, outbox, *[b""] * 400, topic=topic)
    add(engine, outbox, b"x")
    with relaying(outbox, engine, client):
        wait_until(lambda: count_rows(engine, outbox.table) == 800)
    assert read_bodies(client) == [b"x"]


@only_on("sqlite")
def test_a_relay_on_a_thread_fails_when_its_broker_group_is_replaced(engine, outbox, tmp_path):
    (address,) = free_addresses(1)
    with blocking.embed(tmp_path / "old", listen=address) as old, blocking.connect(address) as client:
        client.admin.topics()
        old.close()
        with blocking.embed(tmp_path / "new", listen=address), relaying(outbox, engine, client) as relay:
            add(engine, outbox, b"x")
            assert isinstance(relay.exception(PATIENCE_S), GroupReplaced)
    assert count_rows(engine, outbox.table) == 1


@only_on("sqlite")
def test_the_relay_command_goes_on_with_the_group_that_replaced_its_own(engine, outbox, tmp_path):
    (address,) = free_addresses(1)
    command = [sys.executable, "-m", "mqcluster", "relay", "--database", str(engine.url)]
    environment = os.environ | {"MQCLUSTER_SERVERS": address}
    with (
        blocking.embed(tmp_path / "old", listen=address) as old,
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as relay,
    ):
        try:
            add(engine, outbox, b"to the old")
            wait_until(lambda: count_rows(engine, outbox.table) == 0)
            old.close()
            with blocking.embed(tmp_path / "new", listen=address) as new:
                add(engine, outbox, b"to the new")
                wait_until(lambda: count_rows(engine, outbox.table) == 0)
                assert read_bodies(new.client) == [b"to the new"]
        finally:
            relay.terminate()
        log = relay.communicate(timeout=2 * PATIENCE_S)[1]
    assert relay.returncode == 0 and "restored or replaced" in log and "connected to the new" in log


@only_on("sqlite")
def test_the_relay_fails_when_the_brokers_no_longer_let_it_in(engine, outbox, tmp_path, monkeypatch):
    monkeypatch.setattr("mqcluster.client.routing.outage.CHECK_PERIOD_S", 0.01)
    (address,) = free_addresses(1)
    with blocking.embed(tmp_path / "old", listen=address) as old, blocking.connect(address) as client:
        client.admin.topics()
        old.close()
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another secret"))
        with blocking.embed(tmp_path / "new", listen=address), relaying(outbox, engine, client) as relay:
            add(engine, outbox, b"x")
            assert isinstance(relay.exception(PATIENCE_S), mqcluster.AccessDenied)
    assert count_rows(engine, outbox.table) == 1


@only_on("sqlite")
def test_a_topic_that_the_relay_may_not_write_holds_up_no_other(engine, outbox, client, monkeypatch):
    put = blocking.Producer.put

    def put_or_deny(producer, topic, *arguments, **options):
        if topic != "t":
            raise mqcluster.AccessDenied("this user may not produce to it")
        return put(producer, topic, *arguments, **options)

    monkeypatch.setattr(blocking.Producer, "put", put_or_deny)
    add(engine, outbox, b"", topic="forbidden")
    add(engine, outbox, b"x")
    assert outbox.relay_once(engine, client) == 1
