"""The bank through an outbox and an inbox: it debits, relays and credits, and dies at the worst moments."""

import os
import random
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

import mqcluster
from faultsuite.children.child import die, run_blocking_child
from faultsuite.children.ledger import amount_of
from faultsuite.values import body_of, value_of
from mqcluster.outbox import Inbox, Outbox

DEATHS = ("before-local-commit", "after-local-commit", "before-deleting", "before-crediting", "before-acknowledging")
OUTBOX = Outbox()
INBOX = Inbox()
_PAUSE_S = 0.1


def open_database(path):
    """A paused child may hold the lock. Only processes die here, so nothing needs syncing."""
    engine = sa.create_engine(f"sqlite:///{path}", connect_args={"timeout": 600})
    sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
    return engine


def _record(connection, value, change):
    """Unlike a teller's ledger, this does nothing about a repeat."""
    connection.exec_driver_sql("INSERT INTO transfers VALUES (NULL, ?, 1)", (value,))
    connection.exec_driver_sql("UPDATE account SET balance = balance + ?", (change,))


def work(client, journal, *, topic, debits, credits, transfers, death):
    debits = open_database(debits)
    credits = open_database(credits)
    stop = threading.Event()
    doomed = []

    def die_if(moment):
        if doomed and death == moment:
            journal.finish(journal.begin(f"die {moment}", ""))
            die()

    def debit():
        for number in range(transfers):
            value = f"{journal.process}-{number}"
            with debits.connect() as connection:
                _record(connection, value, -amount_of(value))
                OUTBOX.add(connection, topic, body_of(value), shard_key=random.choice("abcdefgh"))
                doomed.extend([True] * (number >= transfers - 3))
                die_if("before-local-commit")
                kind = "commit" if random.random() < 0.8 else "rollback"
                getattr(connection, kind)()
            journal.finish(journal.begin(kind, value))
            die_if("after-local-commit")
            if stop.wait(random.uniform(0, 2 * _PAUSE_S)):
                return

    def credit(message):
        with credits.begin() as connection:
            if first := INBOX.first_time(connection, message, group=topic):
                _record(connection, value := value_of(message.body), amount_of(value))
            die_if("before-crediting")
        journal.finish(journal.begin("credit" if first else "repeat", value_of(message.body)))
        die_if("before-acknowledging")

    @sa.event.listens_for(debits, "before_execute")
    def before_deleting(connection, statement, *_):
        if getattr(statement, "is_delete", False):
            die_if("before-deleting")

    def fail(failure):
        if not stop.is_set():
            traceback.print_exception(failure.exc_value)
            os._exit(1)

    threading.excepthook = fail
    relay = partial(OUTBOX.relay, debits, client, stop=stop)
    consume = partial(client.consume, topic, credit, group=topic)
    for job in (debit, relay, consume):
        threading.Thread(target=job, daemon=True).start()
    sys.stdin.read()
    stop.set()
    with suppress(mqcluster.Error):  # what is not sent or acknowledged is left to the next clerk
        client.close()


if __name__ == "__main__":
    run_blocking_child(work)
