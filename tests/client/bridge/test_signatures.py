"""The three APIs have the same names and take the same arguments, to a program and to a type checker."""

import inspect
import subprocess
import sys

import pytest

import mqcluster
from mqcluster import aio, blocking

CLASSES = ["Admin", "Client", "EmbeddedBroker", "Pending", "Producer", "Subscription", "Transaction"]
# Leaving a block closes these in every API. A blocking program may have no block to leave.
ONLY_BLOCKING = {"close", "closed"}
INTERNAL = {"aclose", "batch", "index"}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def shape(kind):
    names = {name for name in dir(kind) if not name.startswith("_")} - INTERNAL
    return {name: parameters(value) if callable(value := getattr(kind, name)) else "property" for name in names}


@pytest.mark.parametrize("api", [aio, blocking])
def test_the_names_and_signatures_are_those_of_trio(api):
    assert sorted(api.__all__) == sorted(mqcluster.__all__)
    for name in mqcluster.__all__:
        ours = getattr(mqcluster, name)
        theirs = getattr(api, name)
        if name in CLASSES:
            extra = ONLY_BLOCKING if api is blocking else ()
            assert {key: value for key, value in shape(theirs).items() if key not in extra} == shape(ours), name
        elif inspect.isfunction(ours):
            assert parameters(theirs) == parameters(ours), name
        else:
            assert theirs is ours


@pytest.mark.parametrize("api", ["aio", "blocking"])
def test_a_client_needs_neither_the_broker_nor_what_only_linux_has(mqcluster_broker, api):
    program = f"""
import asyncio, os, sys, trio
for name in ("fdatasync", "posix_fallocate", "posix_fadvise", "eventfd", "pipe2", "sched_getaffinity", "O_DIRECT"):
    delattr(os, name)
for name in ("cluster", "storage", "replication", "scheduler", "embedding"):
    sys.modules[f"mqcluster.{{name}}"] = None
sys.modules.update(dict.fromkeys(["fcntl", "resource", "sqlite3", "pysyncobj", "lark"]))
from mqcluster import {api} as api

async def main():
    async with api.connect() as client:
        await client.send("t", b"x")
        await client.consume("t", lambda message: print(message.body), group="g", idle=0.05)

if "{api}" == "aio":
    asyncio.run(main())
else:
    client = api.connect()
    client.send("t", b"x")
    client.consume("t", lambda message: print(message.body), group="g", idle=0.05)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("b'x'\n", "")
