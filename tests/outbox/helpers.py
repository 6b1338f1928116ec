"""What the outbox's tests share."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from support import PATIENCE_S


def only_on(*databases):
    return pytest.mark.parametrize("engine", databases, indirect=True)


def wait_until(condition):
    give_up_at = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.02)


def read(client, topic="t"):
    with client.subscribe(topic, idle=0) as messages:
        return list(messages)


def read_bodies(client, topic="t"):
    return [message.body for message in read(client, topic)]


def add(engine, outbox, *bodies, topic="t", **options):
    with engine.begin() as connection:
        return [outbox.add(connection, topic, body, **options) for body in bodies]


def count_rows(engine, table):
    with engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def execute(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.execute(sa.text(statement) if isinstance(statement, str) else statement)


def delivered(topic="t", message_id="id-1"):
    """As much of a message as the inbox looks at."""
    return SimpleNamespace(topic=topic, id=message_id, all_properties={})


@contextmanager
def relaying(outbox, engine, client):
    """Run a relay on a thread, and give its future."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(outbox.relay, engine, client, stop=stop, poll=0.01)
        finally:
            stop.set()
