"""Runs one test, written with `await`, through each of the three APIs."""

import asyncio
import inspect
import threading
import time
from collections.abc import Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio
from support import PATIENCE_S

import mqcluster
from mqcluster import aio, blocking
from mqcluster.protocol.util.tasks import background


class Style:
    """How a test sleeps, waits and serves in one of the APIs."""

    async def until(self, condition):
        give_up_at = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < give_up_at
            await self.sleep(0.005)


class Trio(Style):
    """The trio API, which is the client itself."""

    module = mqcluster
    sleep = staticmethod(trio.sleep)
    run = staticmethod(trio.run)

    @asynccontextmanager
    async def serving(self, serve):
        """Run `serve(client)`, on a client of its own, and stop it as a program would."""
        async with mqcluster.connect() as client, background() as nursery:
            nursery.start_soon(serve, client)
            yield


class Aio(Style):
    """The asyncio API."""

    module = aio
    sleep = staticmethod(asyncio.sleep)

    def run(self, test):
        asyncio.run(test())

    @asynccontextmanager
    async def serving(self, serve):
        async with aio.connect() as client:
            task = asyncio.create_task(serve(client))
            try:
                yield
            finally:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task


class Awaited:
    """Gives a blocking object the shape of an async one. Its coroutines never suspend."""

    NEVER_AWAITED = frozenset({"connect", "embed", "producer", "subscribe", "transaction", "defer", "result"})

    def __init__(self, target):
        self._target = target

    @classmethod
    def of(cls, value):
        ours = type(value).__module__.endswith(".blocking") or isinstance(value, Iterator)
        return cls(value) if ours else value

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if not inspect.isroutine(value):
            return self.of(value)

        def call(*args, **kw):
            return self.of(value(*args, **kw))

        async def awaited(*args, **kw):
            return call(*args, **kw)

        return call if name in self.NEVER_AWAITED or name.endswith("_pages") else awaited

    async def __aenter__(self):
        return self.of(self._target.__enter__())

    async def __aexit__(self, *failure):
        return self._target.__exit__(*failure)

    async def __aiter__(self):
        for item in self._target:
            yield item

    async def __anext__(self):
        return next(self._target)


class Blocking(Style):
    """The blocking API, made to look like an async one."""

    module = Awaited(blocking)

    async def sleep(self, seconds):
        time.sleep(seconds)  # noqa: ASYNC251

    def run(self, test):
        with pytest.raises(StopIteration):
            test().send(None)

    @asynccontextmanager
    async def serving(self, serve):
        errors = []

        def run():
            try:
                serve(client)
            except mqcluster.Error as error:
                errors.append(error)

        with blocking.connect() as client:
            (thread := threading.Thread(target=run)).start()
            yield
        thread.join(PATIENCE_S)
        assert not thread.is_alive() and not errors


def in_each_style(test):
    """The test takes `api`, and then fixtures."""

    @pytest.mark.parametrize("api", [Trio(), Aio(), Blocking()], ids=["trio", "aio", "blocking"])
    def run(api, **fixtures):
        api.run(partial(test, api, **fixtures))

    run.__signature__ = inspect.signature(test)
    run.pytestmark += getattr(test, "pytestmark", [])
    return run
