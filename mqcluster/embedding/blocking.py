"""`embed` and `embed_name_server` for plain threads. Each has a thread of its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial, wraps
from operator import attrgetter
from typing import ParamSpec

from mqcluster.client.bridge.blocking import Client, Closing
from mqcluster.client.bridge.client_calls import ClientCalls
from mqcluster.client.bridge.thread_waiting import close_bridge, open_bridge, outcome
from mqcluster.embedding import core, servers

P = ParamSpec("P")


class EmbeddedBroker(Closing):
    """A broker in this process, with its address and a client for it.

    After a fork the broker stays in the parent, and the child's `client` connects to it.
    """

    def __init__(self, calls: ClientCalls) -> None:
        self._calls = calls
        self._broker: core.EmbeddedBroker = calls.bridge.root.opened.value
        self.address = self._broker.address
        self.client = Client(calls, self._broker._connect)

    def wait_until_voting(self) -> None:
        outcome(self._calls.bridge.call(self._broker.wait_until_voting))

    def wait_until_left(self) -> None:
        outcome(self._calls.bridge.call(self._broker.wait_until_left))

    def _close(self, error: BaseException | None) -> None:
        self.client._close(error)


def _bridged_embed(embed: Callable[P, AbstractAsyncContextManager[core.EmbeddedBroker]]) -> Callable[P, EmbeddedBroker]:
    """Make this API's `embed`, with the signature of trio's."""

    @wraps(embed)
    def embedded(*args: P.args, **kw: P.kwargs) -> EmbeddedBroker:
        return EmbeddedBroker(open_bridge(partial(embed, *args, **kw), attrgetter("client")))

    return embedded


def _bridged_name_server(
    embed: Callable[P, AbstractAsyncContextManager[str]],
) -> Callable[P, AbstractContextManager[str]]:
    """Make this API's `embed_name_server`, with the signature of trio's."""

    @wraps(embed)
    @contextmanager
    def embedded(*args: P.args, **kw: P.kwargs) -> Iterator[str]:
        calls = open_bridge(partial(embed, *args, **kw), lambda _: None)
        try:
            yield calls.bridge.root.opened.value
        finally:
            close_bridge(calls)

    return embedded


embed = _bridged_embed(core.embed)
embed_name_server = _bridged_name_server(servers.embed_name_server)
