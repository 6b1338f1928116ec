"""One producer's stream of send requests to one broker group: numbered, pipelined, and bounded."""

import math
from functools import partial
from typing import Protocol

import trio
from msgspec.structs import replace

from mqcluster.client.producer.batches import SendRequest
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import (
    Error,
    OutOfSequence,
    ProducerExpired,
    Refused,
    UnknownOutcome,
)
from mqcluster.protocol.limits import MAX_SENDS_IN_FLIGHT, MIB, PRODUCER_MEMORY_MS
from mqcluster.protocol.requests.produce import OpenProducer, Send, SendOutcomes
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal

BUFFER_BYTES = 8 * MIB
# While this many requests are in flight, one that is not full goes on filling.
_PIPELINE_DEPTH = 2
# An awaited send waits for the one before it no longer than this, or on a slow link it would take two round trips.
_PATIENCE_S = 0.02
_IMPATIENT_DEPTH = 16
# Messages without a key go to other groups while a request has waited this long.
_STALLED_S = 1.0
# An idle producer takes a new id well before the group forgets its old one.
_RENEW_AFTER_S = PRODUCER_MEMORY_MS / 1000 / 4

SendResult = SendOutcomes | Error


class Watcher(Protocol):
    """What is told of each request's progress."""

    def opened(self, request: SendRequest) -> None: ...
    def sealed(self, request: SendRequest) -> None: ...
    def finished(self, request: SendRequest, failure: Error | None) -> None: ...


class SendPipeline:
    """The requests that are being filled and in flight.

    In a chained pipeline a failed request takes every later one with it. Otherwise each stands alone.
    """

    def __init__(self, group: BrokerGroup, watcher: Watcher, *, chained: bool) -> None:
        self.group = group
        self.open: SendRequest | None = None
        self.last_messages = 0  # how many the last request had
        self._clock = current_clock()
        self._watcher = watcher
        self._chained = chained
        self._depth = _PIPELINE_DEPTH if chained else 1
        self._failure: Error | None = None
        self._producer_id = self._sequence = 0
        self._used_at = -math.inf
        self._in_flight: dict[int, SendRequest] = {}
        self._in_flight_bytes = 0
        self._renewing = trio.Lock()
        self._filling = Signal()
        self._drained = Signal()

    @property
    def idle(self) -> bool:
        return not self._in_flight

    @property
    def stalled(self) -> bool:
        oldest = next(iter(self._in_flight.values()), None)
        if oldest is None or oldest.call is None:
            return False
        return oldest.call.sent_at < self._clock.monotonic() - _STALLED_S

    def unfinished(self) -> list[SendRequest]:
        return [*self._in_flight.values(), *filter(None, [self.open])]

    async def run(self) -> None:
        """Send the open request once the tasks that fill it have run, and the pipeline has room."""
        while True:
            request = self.open
            if request is None:
                await self._filling.wait()
            elif self._has_window() and (len(self._in_flight) < self._depth or self._patience_s() <= 0):
                self.seal()
            else:
                wake_at = min(self.group.put_off(request.deadline), trio.current_time() + self._patience_s())
                with trio.move_on_at(wake_at) as waiting:
                    await self._drained.wait()
                if not self._chained:
                    await trio.lowlevel.checkpoint()  # the tasks that were just answered send again, and join it
                if waiting.cancelled_caught and request is self.open and self.group.has_passed(request.deadline):
                    self.open = None
                    self._finish(request, self.group.unavailable())

    def _patience_s(self) -> float:
        """Return for how much longer the open request waits for those in flight."""
        if self._chained or len(self._in_flight) >= _IMPATIENT_DEPTH or not self._has_window():
            return math.inf
        latest = next(reversed(self._in_flight.values())).call
        if latest is None or not latest.sent:  # there is no leader
            return math.inf
        return latest.sent_at + _PATIENCE_S - self._clock.monotonic()

    def new_request(self, timeout_s: float, deadline: float) -> SendRequest | None:
        """Send the open request and return an empty one, if that needs no `wait`. Then `wake`, or `seal`."""
        if self.open is not None and self._has_window():
            self.seal()
        if self.open is not None or self._is_full() or self._needs_id():
            return None
        request = SendRequest(self.group, timeout_s, deadline, chained=self._chained)
        self._watcher.opened(request)
        self.open = request
        return request

    def wake(self) -> None:
        self._filling.fire()

    async def wait(self) -> None:
        """Wait for room, or fetch a producer id. Tasks that start together share one."""
        if self._is_full():
            await self._drained.wait()
            return
        async with self._renewing:
            if self._needs_id():
                opened = await self.group.call(OpenProducer(), deadline=math.inf)
                self._producer_id = opened.producer_id
                self._used_at = trio.current_time()

    async def flush(self) -> None:
        """Wait until every request so far has finished."""
        await trio.lowlevel.checkpoint()
        for request in self.unfinished():
            await request.finished.wait()

    def close(self, why: str) -> None:
        for request in list(self._in_flight.values()):
            self._fail(request, why)
        self.drop_unsent(why)

    def drop_unsent(self, why: str) -> None:
        if (unsent := self.open) is not None:
            self.open = None
            self._finish(unsent, Refused(f"the message was not stored, since {why}"))
        self._drained.fire()

    def seal(self) -> None:
        """Send the open request."""
        request = self.open
        self.open = None
        assert request is not None
        headers = []
        payloads = []
        for batch in request.batches:
            header, payload = batch.seal()
            headers.append(header)
            payloads.append(payload)
            request.messages += batch.count
        self.last_messages = request.messages
        request.last = {}
        self._watcher.sealed(request)
        self._sequence = request.sequence = self._sequence + 1
        self._in_flight[request.sequence] = request
        self._in_flight_bytes += request.size_bytes
        send = Send(self._producer_id, request.sequence, self._floor(), self._chained, tuple(headers))
        request.call = Call(send, b"".join(payloads), request.deadline, partial(self._answered, request))
        self.group.submit(request.call)

    def _floor(self) -> int:
        """Return the sequence of the oldest request in flight."""
        return next(iter(self._in_flight))

    def _has_window(self) -> bool:
        return self._sequence + 1 - next(iter(self._in_flight), self._sequence) < MAX_SENDS_IN_FLIGHT

    def _is_full(self) -> bool:
        return self._in_flight_bytes >= BUFFER_BYTES or not self._has_window()

    def _needs_id(self) -> bool:
        return not self._in_flight and trio.current_time() - self._used_at > _RENEW_AFTER_S

    def _answered(self, request: SendRequest, result: SendResult, blob: memoryview) -> None:
        call = request.call
        assert call is not None
        if isinstance(result, OutOfSequence):
            # An earlier request was refused or given up, so this one goes again with the floor past it.
            assert call.request is not None
            call.set_request(replace(call.request, floor=self._floor()))
            self.group.submit(call)
            return
        if isinstance(result, ProducerExpired):
            self._used_at = -math.inf
        elif not isinstance(result, Error):
            self._used_at = trio.current_time()
        if isinstance(result, Refused) and call.in_doubt:  # the refusal says nothing of the earlier attempt
            result = UnknownOutcome(f"the message may or may not be stored. A second attempt was refused: {result}")
        self._finish(request, result)

    def _fail(self, request: SendRequest, why: str, *, never_stored: bool = False) -> None:
        call = request.call
        if call is not None and request.sequence in self._in_flight:
            self.group.withdraw(call)
            if (call.sent or call.in_doubt) and not never_stored:
                self._finish(request, UnknownOutcome(f"the message may or may not be stored, since {why}"))
            else:
                self._finish(request, Refused(f"the message was not stored, since {why}"))

    def _finish(self, request: SendRequest, result: SendResult) -> None:
        if self._in_flight.pop(request.sequence, None) is not None:
            self._in_flight_bytes -= request.size_bytes
        request.call = None
        failure = None
        for position, batch in enumerate(request.batches):
            batch.outcome = result if isinstance(result, Error) else result.rows[position].outcome()
            if isinstance(batch.outcome, Error):
                failure = batch.outcome
                batch.limit = 0
        request.finished.set()
        self._drained.fire()
        self._failure = self._failure or failure
        self._watcher.finished(request, failure)
        request.batches = []
        request.last = {}
        if failure is not None and self._chained:
            self._fail_successors(request, failure)

    def _fail_successors(self, failed: SendRequest, failure: Error) -> None:
        """The broker stores a request only after the one before it, so if that never happens, neither do these."""
        why = f"an earlier one failed: {self._failure}"
        later = [request for sequence, request in self._in_flight.items() if sequence > failed.sequence > 0]
        if later:
            self._fail(later[0], why, never_stored=isinstance(failure, Refused))
        else:
            self.drop_unsent(why)
