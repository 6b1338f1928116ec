"""The app's calls, in this process. Each test has a new database, which `engine` reaches through SQLAlchemy."""

import threading
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import django
import pytest
from django import db
from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import override_settings
from outbox.helpers import add, count_rows, delivered, execute, only_on, read, read_bodies, wait_until

from mqcluster import InvalidRequest, Unavailable
from mqcluster.django import get_client
from mqcluster.outbox import Inbox, Outbox
from mqcluster.protocol.net.address import free_addresses
from mqcluster.relaying.relay import Relay

IN_MEMORY = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(
    INSTALLED_APPS=["mqcluster.django"],
    DATABASES={"default": dict(IN_MEMORY), "other": dict(IN_MEMORY)},
    LOGGING_CONFIG=None,
    TIME_ZONE=None,
)
django.setup()

from mqcluster.django import inbox, outbox  # noqa: E402
from mqcluster.django.store import DjangoStore  # noqa: E402

on_both = only_on("sqlite", "postgresql")


@pytest.fixture
def unmigrated(engine):
    url = engine.url
    backend = {"sqlite": "sqlite3", "postgresql": "postgresql"}[engine.dialect.name]
    where = {"NAME": url.database, "USER": url.username, "HOST": url.query.get("host")}
    db.connections.settings["default"].update(where, ENGINE=f"django.db.backends.{backend}")
    db.connections["default"] = db.connections.create_connection("default")
    yield engine
    db.connections.close_all()


@pytest.fixture
def database(unmigrated):
    call_command("migrate", verbosity=0)
    return unmigrated


@pytest.fixture
def client(mqcluster_broker):
    with get_client() as client:
        yield client


@on_both
def test_a_message_commits_or_rolls_back_with_its_block(database, client):
    with transaction.atomic():
        key = outbox.add("t", "kept", tag="placed", keys=["k"], shard_key="s", properties={"odd": "é\0"})
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            outbox.add("t", "inner", shard_key="s")
            raise ZeroDivisionError
        assert count_rows(database, Outbox().table) == 0
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        outbox.add("t", "outer", shard_key="s")
        raise ZeroDivisionError
    assert (outbox.relay_all(), outbox.relay_all()) == (1, 0)
    (message,) = read(client)
    assert (message.body, message.tag, message.keys, message.properties) == (b"kept", "placed", ["k"], {"odd": "é\0"})
    assert client.send("t", "", shard_key="s", dedup_key=key).duplicate


@on_both
def test_a_write_outside_a_transaction_on_its_database_is_refused(database):
    for write in (lambda: outbox.add("t", ""), lambda: inbox.first_time(delivered(), group="g")):
        with pytest.raises(InvalidRequest, match=r"inside transaction\.atomic"):
            write()
        with transaction.atomic(using="other"), pytest.raises(InvalidRequest, match="the same `using`"):
            write()
    assert count_rows(database, Outbox().table) == count_rows(database, Inbox().table) == 0


@on_both
def test_the_inbox_remembers_only_what_commits_until_it_is_pruned(database):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        assert inbox.first_time(delivered(), group="g")
        raise ZeroDivisionError
    with transaction.atomic():
        assert [inbox.first_time(delivered(), group=group) for group in "ggG"] == [True, False, True]
    execute(database, "UPDATE mqcluster_inbox SET handled_ms = 0 WHERE consumer_group = 'g'")
    assert call_command("mqcluster_prune_inbox", "--older-than=7d", stdout=StringIO()) == "Records deleted: 1"
    with transaction.atomic():
        assert [inbox.first_time(delivered(), group=group) for group in "gG"] == [True, False]


@on_both
@pytest.mark.parametrize("made_by", ["django", "sqlalchemy"])
def test_django_and_sqlalchemy_use_each_others_rows(made_by, unmigrated, client):
    engine, their_outbox, their_inbox = unmigrated, Outbox(), Inbox()
    if made_by == "sqlalchemy":
        their_outbox.create(engine)
        their_inbox.create(engine)
    call_command("migrate", fake_initial=True, verbosity=0)
    add(engine, their_outbox, "theirs", shard_key="k")
    assert outbox.relay_all() == 1
    with transaction.atomic():
        outbox.add("t", "ours", shard_key="k")
    assert their_outbox.relay_once(engine, client) == 1
    first, second = read(client)
    with engine.begin() as connection:
        assert their_inbox.first_time(connection, first, group="g")
    with transaction.atomic():
        assert [inbox.first_time(message, group="g") for message in (first, second)] == [False, True]
    with engine.begin() as connection:
        assert not their_inbox.first_time(connection, second, group="g")


@only_on("sqlite")
def test_the_migrations_match_the_models(database):
    call_command("makemigrations", "mqcluster", check=True, dry_run=True, verbosity=0)


@only_on("postgresql")
def test_the_relay_outlasts_a_dropped_connection(database, client, monkeypatch, caplog):
    monkeypatch.setattr("mqcluster.relaying.relay._RETRY_S", 0.05)
    stop = threading.Event()

    def relay():
        try:
            Relay(stop).run(DjangoStore("default"), client, 0.01)
        finally:
            db.connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(relay)
        try:
            for body in ("before", "after"):
                add(database, Outbox(), body, shard_key="k")
                wait_until(lambda: running.done() or count_rows(database, Outbox().table) == 0)
                database.dispose()
                others = "datname = current_database() AND pid <> pg_backend_pid()"
                execute(database, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        finally:
            stop.set()
    running.result()
    assert read_bodies(client) == [b"before", b"after"] and "works again" in caplog.text


@on_both
def test_the_relay_says_when_the_table_is_missing(unmigrated, client, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(CommandError, match=r"mqcluster_outbox.*manage\.py migrate"):
        call_command("mqcluster_relay")


def test_threads_share_one_client_until_it_is_closed_or_the_settings_change(mqcluster_broker):
    with ThreadPoolExecutor(8) as pool:
        (first,) = set(pool.map(lambda _: get_client(), range(8)))
    first.close()
    second = get_client()
    assert second.send("t", "").offset == 0
    with override_settings(MQCLUSTER={"SERVERS": free_addresses(1), "TIMEOUT": 0.1}), pytest.raises(Unavailable):
        get_client()
    assert second.closed


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("a:1", "must be a dict"),
        ({"servers": "a:1"}, "no key"),
        ({"SERVERS": "a"}, "HOST:PORT"),
        ({"TIMEOUT": []}, "TIMEOUT"),
    ],
)
def test_check_reports_a_bad_setting(setting, words):
    with override_settings(MQCLUSTER=setting), pytest.raises(CommandError, match=words):
        call_command("check")
