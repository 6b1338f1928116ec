"""`embed` and `embed_name_server` for asyncio. Each has its own thread, which a busy loop does not hold up."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from operator import attrgetter
from typing import ParamSpec

from mqcluster.client.bridge.aio import Client, open_bridge
from mqcluster.client.bridge.aio_waiting import outcome
from mqcluster.client.bridge.client_calls import ClientCalls
from mqcluster.embedding import core, servers

P = ParamSpec("P")


class EmbeddedBroker:
    """A broker in this process, with its address and a client for it."""

    def __init__(self, calls: ClientCalls) -> None:
        self._bridge = calls.bridge
        self._broker: core.EmbeddedBroker = calls.bridge.root.opened.value
        self.address = self._broker.address
        self.client = Client(calls)

    async def wait_until_voting(self) -> None:
        await outcome(self._bridge.call(self._broker.wait_until_voting))

    async def wait_until_left(self) -> None:
        await outcome(self._bridge.call(self._broker.wait_until_left))


def _bridged_embed(
    embed: Callable[P, AbstractAsyncContextManager[core.EmbeddedBroker]],
) -> Callable[P, AbstractAsyncContextManager[EmbeddedBroker]]:
    """Make this API's `embed`, with the signature of trio's."""

    @wraps(embed)
    @asynccontextmanager
    async def embedded(*args: P.args, **kw: P.kwargs) -> AsyncIterator[EmbeddedBroker]:
        async with open_bridge(partial(embed, *args, **kw), attrgetter("client")) as calls:
            yield EmbeddedBroker(calls)

    return embedded


def _bridged_name_server(
    embed: Callable[P, AbstractAsyncContextManager[str]],
) -> Callable[P, AbstractAsyncContextManager[str]]:
    """Make this API's `embed_name_server`, with the signature of trio's."""

    @wraps(embed)
    @asynccontextmanager
    async def embedded(*args: P.args, **kw: P.kwargs) -> AsyncIterator[str]:
        async with open_bridge(partial(embed, *args, **kw), lambda _: None) as calls:
            yield calls.bridge.root.opened.value

    return embedded


embed = _bridged_embed(core.embed)
embed_name_server = _bridged_name_server(servers.embed_name_server)
