"""`embed` for trio, on which the other two APIs build."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import ParamSpec

from mqcluster.client.client import Client, open_client
from mqcluster.cluster.broker import Broker
from mqcluster.embedding.servers import RunningBroker, run_broker

P = ParamSpec("P")


class EmbeddedBroker:
    """A broker in this process, with its address and a client for it."""

    def __init__(self, broker: Broker, client: Client, timeout_s: float) -> None:
        self.address = broker.address
        self.client = client
        self._broker = broker
        self._connect = partial(open_client, [broker.address], broker.credentials, timeout_s, wait=False)

    async def wait_until_voting(self) -> None:
        """Wait until it is a full member: the group is bootstrapped, or this broker has caught up with it."""
        await self._broker.wait_until_voting()

    async def wait_until_left(self) -> None:
        """Wait until it has been removed from its group, and has stopped."""
        await self._broker.left.wait()


def _with_client(
    run: Callable[P, AbstractAsyncContextManager[RunningBroker]],
) -> Callable[P, AbstractAsyncContextManager[EmbeddedBroker]]:
    """Make a function that takes the same arguments, and also opens a client."""

    @asynccontextmanager
    @wraps(run, assigned=("__doc__",))
    async def embed(*args: P.args, **kw: P.kwargs) -> AsyncIterator[EmbeddedBroker]:
        async with (
            run(*args, **kw) as (broker, timeout_s),
            open_client([broker.address], broker.credentials, timeout_s, wait=False) as client,
        ):
            yield EmbeddedBroker(broker, client, timeout_s)

    return embed


embed = _with_client(run_broker)
