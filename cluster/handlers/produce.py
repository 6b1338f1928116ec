"""The leader's handling of a send request, up to the log."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial

import trio

from mqcluster.cluster.handlers.repeated_keys import RepeatedKeys
from mqcluster.cluster.handlers.send_checks import STEP_WORK, WORK_PER_BATCH, SendCheck
from mqcluster.cluster.leader.clients import ConnectedClients
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.throttle import SMALL_SEND_BYTES, Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles, handles_at_once
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import OpenProducer, Send, SendBatch
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.send_results import BatchRefusal, BatchResult, SendResult, SplitResult
from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Error, LimitExceeded, ProtocolError, Refused, pack_error
from mqcluster.protocol.limits import MAX_REQUEST_BATCHES, MAX_REQUEST_BYTES, MIB
from mqcluster.protocol.requests import produce as requests
from mqcluster.protocol.requests.produce import BatchRefused, BatchSplit, BatchStored, ProducerOpened
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.proposer import OnResult
from mqcluster.scheduler.leader.timers import Timers

# A long check competes with applying, whose steps are about as long.
_SLICE_S = 0.005


def _reply_part(result: Outcome | BatchRefusal) -> BatchStored | BatchRefused:
    return BatchStored(*result) if isinstance(result, Outcome) else BatchRefused(pack_error(result.to_error()))


def _reply_row(result: BatchResult) -> BatchStored | BatchRefused | BatchSplit:
    return BatchSplit(tuple(map(_reply_part, result.parts))) if isinstance(result, SplitResult) else _reply_part(result)


class ProduceHandlers:
    """Checks each send and proposes it. A send has no task of its own: the proposer's callback sends the reply."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        timers: Timers,
        room: Room,
        throttle: Throttle,
        clients: ConnectedClients,
        latency: Histogram,
        settings: Settings,
    ) -> None:
        self._clock = current_clock()
        self._proposals = proposals
        self._time = time
        self._heartbeats = heartbeats
        self._producers = machine.producers
        self._repeated_keys = RepeatedKeys(machine.topics, machine.dedup_keys, time)
        self._timers = timers
        self._room = room
        self._throttle = throttle
        self._clients = clients
        self._latency = latency
        self._settings = settings
        self._dedup_ms = round(settings.dedup_window_s * 1000)
        self._checking = trio.CapacityLimiter(1)  # more threads would only take the interpreter from the event loop

    @handles(requests.OpenProducer)
    async def open_producer(self, request: requests.OpenProducer, exchange: Exchange) -> ProducerOpened:
        self._room.check()
        return ProducerOpened(await self._proposals.execute(OpenProducer(exchange.user.name)))

    @handles_at_once(requests.Send)
    def send(self, request: requests.Send, exchange: Exchange) -> None:
        blob = exchange.take_blob()
        if len(blob) > MAX_REQUEST_BYTES or len(request.batches) > MAX_REQUEST_BATCHES:
            raise LimitExceeded(
                f"a request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB or {MAX_REQUEST_BATCHES} batches. "
                "Send less at a time."
            )
        if not request.batches or not 0 < request.floor <= request.sequence:
            raise ProtocolError("a send has no batches, or a floor above its sequence")
        received_at = self._clock.monotonic()
        if len(blob) < SMALL_SEND_BYTES:
            self._throttle.small_send_at = received_at
        no_room = self._without_room(request) if self._room.is_short() else ()
        check = SendCheck(request.batches, blob, self._settings, no_room)
        is_checked = check.step(STEP_WORK, self._time.latest_ms)
        if is_checked and not check.dedup_keys:
            self._submit(request, exchange, blob, check, received_at)
        elif is_checked and self._repeated_keys.claim_if_all_new(check.batches):
            with ExitStack() as on_failure:
                on_failure.callback(self._repeated_keys.release, check.batches)
                self._submit(request, exchange, blob, check, received_at)
                on_failure.pop_all()
        else:
            exchange.connection.unfinished_send = partial(self._finish, request, exchange, blob, check, received_at)

    def _without_room(self, request: requests.Send) -> set[int]:
        """Return the indexes of the batches to refuse. Those of other topics in the request are stored all the same."""
        if request.sequence <= self._producers.get(request.producer_id).last_sequence:
            return set()  # even without room, a repeat is told that it was stored
        kinds = [(header.topic, header.rule is not None) for header in request.batches]
        refusals = {
            (topic, waits): self._room.refusal(topic, is_copied_later=waits) for topic, waits in dict.fromkeys(kinds)
        }
        first = next(filter(None, refusals.values()), None)
        if first is not None and (request.chained or all(refusals.values())):
            raise first
        return {index for index, kind in enumerate(kinds) if refusals[kind]}

    async def _finish(
        self, request: requests.Send, exchange: Exchange, blob: Buffer, check: SendCheck, received_at: float
    ) -> None:
        """Go on with a send that takes long to check, or that may repeat some deduplication keys."""
        slices = TimeSlices(self._heartbeats)
        slices.slice_s = _SLICE_S
        try:
            await check.finish(self._time.latest_ms(), slices, self._checking)
            with ExitStack() as on_failure:
                if check.dedup_keys:
                    await self._repeated_keys.claim(check.batches)
                    on_failure.callback(self._repeated_keys.release, check.batches)
                    if await self._repeated_keys.leave_out(check.batches, check.payloads, slices):
                        blob = b"".join(check.payloads)
                self._submit(request, exchange, blob, check, received_at)
                on_failure.pop_all()
        except (Refused, ProtocolError) as error:
            exchange.fail(error)
        except Exception as raised:  # noqa: BLE001 - as for any request, a bug ends only this one
            exchange.fail_unexpectedly(requests.Send, raised)

    def _submit(
        self, request: requests.Send, exchange: Exchange, blob: Buffer, check: SendCheck, received_at: float
    ) -> None:
        batches = check.batches
        if check.no_room:
            blob = b"".join(check.payloads)
        command = Send(
            request.producer_id,
            request.sequence,
            request.floor,
            request.chained,
            self._dedup_ms,
            batches,
            hashes_keys=True,
        )
        size_bytes = len(blob) + (len(batches) + check.dedup_keys) * WORK_PER_BATCH
        claimed = batches if check.dedup_keys else None
        answer = partial(self._answer, exchange, received_at, size_bytes, claimed)
        if check.dues_ms:
            self._submit_delayed(command, b"".join(check.payloads), min(check.dues_ms), answer, exchange.connection)
        else:
            self._proposals.submit(command, blob, answer, exchange.connection)
        exchange.connection.unanswered_send_bytes += size_bytes
        self._clients.add_producer(exchange.connection)

    def _answer(
        self,
        exchange: Exchange,
        received_at: float,
        size_bytes: int,
        claimed: list[SendBatch] | None,
        result: SendResult | Error,
    ) -> None:
        exchange.connection.unanswered_send_bytes -= size_bytes
        if claimed is not None:
            self._repeated_keys.release(claimed)
        if isinstance(result, Error):
            exchange.fail(result)
            return
        try:
            rows = [BatchStored(*each) if type(each) is Outcome else _reply_row(each) for each in result]
            self._latency.observe(self._clock.monotonic() - received_at)
            exchange.reply(requests.SendOutcomes(tuple(rows)))
        except Exception as raised:  # noqa: BLE001 - this is called from apply, where a failure stops the broker
            exchange.fail_unexpectedly(requests.Send, raised)

    def _submit_delayed(self, command: Send, blob: bytes, due_ms: int, answer: OnResult, origin: Hashable) -> None:
        """Until the send is applied, no release may pass its first due time."""
        unapplied = self._timers.unapplied_dues_ms

        def applied(result: object) -> None:
            unapplied.remove(due_ms)
            answer(result)

        unapplied.append(due_ms)
        try:
            self._proposals.submit(command, blob, applied, origin)
        except Exception:
            unapplied.remove(due_ms)
            raise
