"""A broker group in the test's own process, with a clock that the test can move."""

import math
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import trio

from mqcluster.client.bridge.blocking import Client, connect
from mqcluster.client.bridge.thread_waiting import outcome, until_done
from mqcluster.cluster.wiring import Service
from mqcluster.embedding.blocking import EmbeddedBroker, embed
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.times import Duration, parse_duration_ms, to_seconds

_POLL_S = 0.001
_PATIENCE_S = 30.0
# Moving the clock must not delete what the test is about to read, nor a nearly full disk refuse it.
_DEFAULTS: dict[str, Any] = {"retention": 30 * 365 * 86_400, "min_free_bytes": 0}


class Brokers:
    """Real brokers, each on a thread of its own. No call here needs `await`, in any kind of test."""

    def __init__(self, folder: str | os.PathLike[str], count: int = 1, **options: Any) -> None:
        """`options` are those of `embed`."""
        self.addresses = free_addresses(count)
        self.servers = ",".join(self.addresses)
        self._folder, self._options = Path(folder), _DEFAULTS | options
        self._running: dict[str, EmbeddedBroker] = {}
        self._lead_s = self._rested_ms = 0.0
        self._skipping = 0
        self._client: Client | None = None
        try:
            self.restart()
        except BaseException:
            self.close()
            raise

    @property
    def client(self) -> Client:
        """A blocking client."""
        self._client = self._client or connect(self.servers, credentials=self._options.get("credentials"))
        return self._client

    @property
    def leader(self) -> str:
        """The leader's address. It waits while there is an election."""
        give_up_at = time.monotonic() + _PATIENCE_S
        while len(self._running) > len(self.addresses) // 2 and time.monotonic() < give_up_at:
            for address, broker in self._running.items():
                if (service := broker._broker._broker.service) is not None and service.node.leading:
                    return address
            time.sleep(_POLL_S)
        raise Unavailable(f"{len(self._running)} of {len(self.addresses)} brokers run, and none leads. Call restart().")

    def kill_leader(self) -> str:
        """Stop the leader with no handover and no goodbye, and return its address."""
        self.kill(leader := self.leader)
        return leader

    def kill(self, address: str) -> None:
        bridge = self._running.pop(address)._calls.bridge
        bridge.root.closed.cancel()
        until_done(bridge.root.closed)
        bridge.thread.join()
        bridge.root.closed.result()

    def restart(self) -> None:
        """Start every broker that is not running, on its own data, and wait for a leader."""
        for address in self.addresses:
            if address not in self._running:
                data_dir = self._folder / f"broker-{address.rpartition(':')[2]}"
                broker = self._running[address] = embed(data_dir, listen=address, peers=self.addresses, **self._options)
                broker._calls.bridge.serve(partial(self._attend, broker))
        for broker in self._running.values():
            broker.wait_until_voting()
        _ = self.leader

    def now(self) -> datetime:
        """The brokers' time."""
        return datetime.fromtimestamp(time.time() + self._lead_s, UTC)

    def advance(self, by: Duration | str) -> None:
        """Move the brokers' clock on, as by `'30m'`. When it returns, every message that is due is in its queue."""
        self._move(parse_duration_ms(by) / 1000 if isinstance(by, str) else to_seconds("by", by))
        while len(self._running) > len(self.addresses) // 2:
            broker = self._running[self.leader]
            if outcome(broker._calls.bridge.call(partial(self._is_level, broker))):
                return
            time.sleep(_POLL_S)

    @contextmanager
    def skipping_delays(self) -> Iterator[None]:
        """In this block the clock jumps to each delayed message and each retry, as soon as one is waiting."""
        self._skipping += 1
        try:
            yield
        finally:
            self._skipping -= 1

    def close(self) -> None:
        try:
            if self._client is not None:
                self._client.close()
        finally:
            for address in list(self._running):
                self.kill(address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _move(self, by_s: float) -> None:
        self._lead_s += by_s
        for broker in list(self._running.values()):
            broker._calls.bridge.soon(self._set_clock, broker)

    # On a broker's thread

    def _set_clock(self, broker: EmbeddedBroker) -> Service | None:
        if (service := broker._broker._broker.service) is not None and service.node.health.clock.lead_s != self._lead_s:
            service.lead_clock(self._lead_s)
        return service

    async def _is_level(self, broker: EmbeddedBroker) -> bool:
        service = self._set_clock(broker)
        return service is not None and service.node.leading and _next_due_ms(service) > service.node.earliest_ms()

    async def _attend(self, broker: EmbeddedBroker) -> None:
        known = None
        while True:
            if (service := self._set_clock(broker)) is not None:
                if service is not known:
                    settle, known = service.leader_requests[Op.SETTLE], service
                    service.leader_requests[Op.SETTLE] = partial(self._note_rests, service, settle)
                if self._skipping and service.node.leading:
                    self._skip(service)
            await trio.sleep(_POLL_S if self._skipping else 5 * _POLL_S)

    async def _note_rests(self, service: Service, settle: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """An ordered consumer waits out a retry itself, for as long as this reply says."""
        delays_ms, _ = reply = await settle(*arguments)
        if max(delays_ms, default=0) > 0:
            self._rested_ms = max(self._rested_ms, service.node.latest_ms() + max(delays_ms))
        return reply

    def _skip(self, service: Service) -> None:
        now_ms = service.node.earliest_ms()
        due_ms = min(_next_due_ms(service), self._rested_ms if self._rested_ms > now_ms else math.inf)
        if now_ms < due_ms < math.inf:
            self._move((due_ms - now_ms) / 1000)


def _next_due_ms(service: Service) -> float:
    first = next(service.machine.schedule.runs_by_due(), None)
    return math.inf if first is None else first.head_due_ms
