"""A program that uses each part of the blocking client under gevent. Its argument is what it does first."""

import importlib
import os
import select
import sys
import tempfile

import gevent
from gevent import monkey

if sys.argv[1] == "import":
    importlib.import_module("mqcluster.blocking")
monkey.patch_all()

from mqcluster import blocking  # noqa: E402
from mqcluster.testing import Brokers  # noqa: E402

HUB = gevent.get_hub()


def waiting_lets_other_greenlets_run(client):
    with client.subscribe("late") as messages:
        sending = gevent.spawn_later(0.05, client.send, "late", "hello")
        assert next(messages).body == b"hello"
    sending.get()
    with client.subscribe("never") as messages, gevent.Timeout(0.05, False):
        next(messages)
        raise AssertionError("the timeout did not end the wait")


def greenlets_share_a_client_and_a_producer(client):
    sends = [gevent.spawn(client.send, "many", f"sent {number}") for number in range(200)]
    assert len({send.get().id for send in sends}) == 200

    def put_some(name):
        for number in range(500):
            producer.put("many", f"{name} {number}".encode())
            if number % 50 == 0:
                gevent.sleep(0)

    with client.producer() as producer:
        gevent.joinall([gevent.spawn(put_some, name) for name in "abcd"], raise_error=True)
    handled = []

    def handle(message):
        handled.append((message.body, gevent.get_hub()))
        if len(handled) == 2200:
            client.close()

    client.consume("many", handle, group="all", concurrency=4)
    assert len(set(handled)) == len(handled) == 2200 and {hub for _, hub in handled} == {HUB}


def a_responder_runs_in_the_programs_hub(client):
    responder = gevent.spawn(client.respond, "ask", lambda _: str(gevent.get_hub() is HUB), group="answer")
    assert client.request("ask", "").body == b"True"
    with client.transaction("paid", "", producer_group="shop"):
        pass
    client.close()
    responder.get()


def closing_frees_every_descriptor(client):
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        blocking.connect().close()
    assert len(os.listdir("/proc/self/fd")) == before
    client.admin.backup(f"{folder}/backup")  # on trio's worker threads


def a_forked_child_connects_again(client):
    if (child := os.fork()) == 0:
        os._exit(client.send("forked", "", shard_key="k").offset + 7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert client.send("forked", "", shard_key="k").offset == 1


with tempfile.TemporaryDirectory() as folder:
    for check in (
        waiting_lets_other_greenlets_run,
        greenlets_share_a_client_and_a_producer,
        a_responder_runs_in_the_programs_hub,
        closing_frees_every_descriptor,
        a_forked_child_connects_again,
    ):
        with blocking.connect() as client:
            check(client)
    with Brokers(f"{folder}/embedded") as brokers:
        assert brokers.client.send("t", "").offset == 0
assert not hasattr(select, "epoll"), "the rest of the program must stay patched"
print("done")
