"""A broker group in the test's own process, with a clock that the test can move."""

import math
import os
import time
from collections.abc import Iterator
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
from mqcluster.protocol.util.clock import SYSTEM_CLOCK, current_clock
from mqcluster.protocol.util.durations import parse_duration_ms
from mqcluster.protocol.util.times import Duration, to_seconds
from mqcluster.testing.hooks import lead_clock, watch_retries_in_place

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
        self._folder = Path(folder)
        self._options = _DEFAULTS | options
        self._running: dict[str, EmbeddedBroker] = {}
        self._lead_s = 0.0
        self._in_place_due_ms = 0.0  # when the latest retry in place is due
        self._skipping = 0  # how many `skipping_delays` blocks are open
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
        give_up_at = SYSTEM_CLOCK.monotonic() + _PATIENCE_S
        while self._has_majority() and SYSTEM_CLOCK.monotonic() < give_up_at:
            for address, broker in self._running.items():
                if (service := _service_of(broker)) is not None and service.node.leading:
                    return address
            time.sleep(_POLL_S)
        raise Unavailable(f"{len(self._running)} of {len(self.addresses)} brokers run, and none leads. Call restart().")

    def kill_leader(self) -> str:
        """Stop the leader with no handover and no goodbye, and return its address."""
        leader = self.leader
        self.kill(leader)
        return leader

    def kill(self, address: str) -> None:
        """Stop a broker with no handover and no goodbye."""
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
                broker._calls.bridge.serve(partial(self._drive_clock, broker))
        for broker in self._running.values():
            broker.wait_until_voting()
        _ = self.leader  # which waits for one

    def now(self) -> datetime:
        """The brokers' time."""
        return datetime.fromtimestamp(current_clock().wall() + self._lead_s, UTC)

    def advance(self, by: Duration | str) -> None:
        """Move the brokers' clock on, as by `'30m'`. When it returns, every message that is due is in its queue."""
        self._move_clock(parse_duration_ms(by) / 1000 if isinstance(by, str) else to_seconds("by", by))
        while self._has_majority():
            broker = self._running[self.leader]
            if outcome(broker._calls.bridge.call(partial(self._has_released_all_due, broker))):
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

    def _has_majority(self) -> bool:
        return len(self._running) > len(self.addresses) // 2

    def _move_clock(self, by_s: float) -> None:
        self._lead_s += by_s
        for broker in list(self._running.values()):
            broker._calls.bridge.soon(self._set_clock, broker)

    # On a broker's thread

    def _set_clock(self, broker: EmbeddedBroker) -> Service | None:
        if (service := _service_of(broker)) is not None and service.node.time.lead_s != self._lead_s:
            lead_clock(service, self._lead_s)
        return service

    async def _has_released_all_due(self, broker: EmbeddedBroker) -> bool:
        service = self._set_clock(broker)
        if service is None or not service.node.leading:
            return False
        now_ms = service.node.time.earliest_ms()
        recurring = next(service.machine.recurring.next_times(None), None)
        return _next_due_ms(service) > now_ms and (recurring is None or recurring.next_ms > now_ms)

    async def _drive_clock(self, broker: EmbeddedBroker) -> None:
        """Keep a broker's clock where the test has put it, and move it on while delays are being skipped."""
        known = None
        in_place_due_ms = self._in_place_due_ms
        while True:
            if (service := self._set_clock(broker)) is not None:
                if service is not known:
                    known = service
                    watch_retries_in_place(service, self._note_retry_in_place)
                if self._skipping and service.node.leading:
                    self._skip_to_next_due(service, in_place_due_ms)
            # A member counts a retry's delay from the leader's answer, so that must leave before the clock moves.
            in_place_due_ms = self._in_place_due_ms
            await trio.sleep(_POLL_S if self._skipping else 5 * _POLL_S)

    def _note_retry_in_place(self, due_ms: int) -> None:
        self._in_place_due_ms = max(self._in_place_due_ms, due_ms)

    def _skip_to_next_due(self, service: Service, in_place_due_ms: float) -> None:
        now_ms = service.node.time.earliest_ms()
        due_ms = _next_due_ms(service)
        if in_place_due_ms > now_ms:
            due_ms = min(due_ms, in_place_due_ms)
        if now_ms < due_ms < math.inf:
            self._move_clock((due_ms - now_ms) / 1000)


def _service_of(broker: EmbeddedBroker) -> Service | None:
    return broker._broker._broker.service


def _next_due_ms(service: Service) -> float:
    first = next(service.machine.schedule.batches_by_due(), None)
    return math.inf if first is None else first.head_due_ms
