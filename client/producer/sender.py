"""One producer over the whole cluster: which group, request and batch each message goes in."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import trio

from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, Batch, Lane, Rule, SendRequest, can_share, lane_of
from mqcluster.client.producer.records import QueueChoice, Record, WholeBatch, queue_choice
from mqcluster.client.producer.send_pipeline import SendPipeline
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.queue_choice import Route, Slot
from mqcluster.client.routing.routes import Routes
from mqcluster.protocol.batch import ATTRIBUTE_FIELDS, Attributes
from mqcluster.protocol.errors import AccessDenied, Error, InvalidRequest, NotFound, Refused, UnknownOutcome
from mqcluster.protocol.limits import check_body_size
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.util.tasks import background

# A message without a key waits this long for one group, and then looks whether another is doing better.
_RECONSIDER_S = 0.25


class _Opening(NamedTuple):
    """An empty request, and the queue that its first batch is for."""

    pipeline: SendPipeline
    request: SendRequest
    route: Route
    queue: int
    round_robin: bool  # the round robin chose the queue, and not the caller or a key


@dataclass
class _PutRange:
    """How many messages had been put when a request was opened, and when it was sealed."""

    at_open: int
    at_seal: int = 0


class Sender:
    """Puts messages in batches, and batches in the pipeline of their broker group. Each request stands alone."""

    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery) -> None:
        self.unkeyed_batches: dict[Lane, Batch] = {}  # the batch that now takes each lane's messages without a key
        self.pipelines: dict[str, SendPipeline] = {}
        self._cluster = cluster
        self._routes = routes
        self._known = routes.known
        self._nursery = nursery
        self.callback_error: Exception | None = None
        self._chained = False
        self._refusal: str | None = None
        routes.watchers.add(self)

    def rerouting(self, topic: str) -> None:
        """A key may move to another queue. Its next message must not join a batch that lies before its last."""
        for pipeline in self.pipelines.values():
            if pipeline.open is not None:
                pipeline.open.end_batches(topic)

    def pipeline(self, group: BrokerGroup) -> SendPipeline:
        if group.name not in self.pipelines:
            self.pipelines[group.name] = SendPipeline(group, self, chained=self._chained)
            self._nursery.start_soon(self.pipelines[group.name].run)
        return self.pipelines[group.name]

    def known_route(self, topic: str) -> Route | None:
        return self._known.get(topic)

    def open_request(self, route: Route, group_name: str) -> SendRequest | None:
        """Return the request that is being filled for a broker group, if the topic's messages may go in it."""
        pipeline = self.pipelines.get(group_name)
        return pipeline.open if pipeline is not None and group_name in route.confirmed else None

    def join_labelled(self, topic: str, body: bytes, labels: tuple[Attributes, int], timeout_s: float) -> Batch | None:
        """A short cut for `join`: one more undelayed message with attributes, if its batch is open and has room.

        It runs for each such message, so it looks things up without checking first, and catches the misses.
        """
        attributes, size_bytes = labels
        _, _, shard_key, _ = attributes
        try:
            if shard_key is not None:
                slots = self._known[topic].slots
                name, queue = slots[queue_for_key(shard_key, len(slots))]
                batch = self.pipelines[name].open.last[topic][queue]  # type: ignore[union-attr]
            elif len((batch := self.unkeyed_batches[topic]).bodies) >= batch.limit:
                return None
        except (KeyError, AttributeError):
            return None
        request = batch.request
        size_bytes += len(body) + MESSAGE_COST_BYTES
        fits = size_bytes <= request.room_bytes if self._chained else request.takes(body, size_bytes, timeout_s)
        if not fits or len(body) > batch.group.max_body_bytes or batch.dedup_keys:
            return None
        if len(batch.attribute_values) != len(batch.bodies) * ATTRIBUTE_FIELDS:
            return None
        request.room_bytes -= size_bytes
        batch.attribute_values.extend(attributes)
        batch.bodies.append(body)
        return batch

    def join(self, topic: str, record: Record, timeout_s: float) -> Batch | None:
        """Add a message to an open request, if one will take it, as the last of the batch that is returned."""
        body, attributes, size_bytes, place, dedup_key, rule = record
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            return None
        _, _, shard_key, _ = attributes
        pinned = route.pinned(place, shard_key, dedup_key)
        batch = None if pinned else self.unkeyed_batches.get(lane_of(topic, rule))
        if not (
            batch is not None
            and len(batch.bodies) < batch.limit
            and can_share(batch.rule, rule)
            and batch.request.takes(body, size_bytes, timeout_s)
        ):
            name, queue = pinned or route.next_slot(self.is_up)
            request = self.open_request(route, name)
            if request is None or not request.takes(body, size_bytes, timeout_s):
                return None
            batch = self._batch_for(request, route, queue, rule, dedup_key, round_robin=not pinned)
        batch.append(body, attributes, size_bytes, rule)
        return batch

    def add_now(self, topic: str, record: Record, timeout_s: float, deadline: float) -> tuple[Batch, int] | None:
        """Add a message to an open request or a new one, if that needs no wait. Return its batch and its place."""
        if (batch := self.join(topic, record, timeout_s)) is not None:
            return batch, len(batch.bodies) - 1
        body, attributes, size_bytes, _, dedup_key, rule = record
        if (opening := self._open(topic, queue_choice(record), len(body), timeout_s, deadline)) is None:
            return None
        pipeline, request, route, queue, round_robin = opening
        batch = self._batch_for(request, route, queue, rule, dedup_key, round_robin=round_robin)
        batch.append(body, attributes, size_bytes, rule)
        if pipeline.idle and pipeline.last_messages == 1 and not self._chained:
            pipeline.seal()  # a single sender has nobody to wait for
        else:
            pipeline.wake()
        return batch, 0

    async def add(self, topic: str, record: Record, timeout_s: float) -> tuple[Batch, int]:
        deadline = trio.current_time() + timeout_s
        while (added := self.add_now(topic, record, timeout_s, deadline)) is None:
            await self._wait_to_open(topic, queue_choice(record), deadline)
        return added

    async def add_whole(
        self, topic: str, whole: WholeBatch, choice: QueueChoice, rule: Rule, timeout_s: float
    ) -> Batch:
        """Add messages as a batch of their own."""
        deadline = trio.current_time() + timeout_s
        largest_bytes = max(map(len, whole.bodies))
        while (opening := self._open(topic, choice, largest_bytes, timeout_s, deadline)) is None:
            await self._wait_to_open(topic, choice, deadline)
        if opening.round_robin:
            opening.route.advance()
        batch = opening.request.open_batch(topic, opening.queue, rule, choice.dedup_key, shared=False)
        batch.set_messages(whole.bodies, whole.attributes)
        opening.request.room_bytes -= whole.size_bytes
        opening.pipeline.wake()
        return batch

    async def choose(self, topic: str, record: Record, deadline: float) -> Slot:
        """Say where a message would go, for a caller that must know beforehand."""
        route = await self._routes.find(topic, deadline)
        if (slot := route.pinned(*queue_choice(record))) is None:
            slot = route.next_slot(self.is_up)
            route.advance()
        return slot

    def _open(
        self, topic: str, choice: QueueChoice, body_bytes: int, timeout_s: float, deadline: float
    ) -> _Opening | None:
        """Return an empty request, with the queue that is chosen, unless that needs a wait."""
        if self._refusal is not None:
            raise Refused(self._refusal)
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            return None
        pinned = route.pinned(*choice)
        name, queue = pinned or route.next_slot(self.is_up)
        pipeline = self.pipelines.get(name) or self.pipeline(self._cluster.group(name))
        check_body_size(body_bytes, pipeline.group.max_body_bytes)
        if name in route.confirmed and (request := pipeline.new_request(timeout_s, deadline)) is not None:
            return _Opening(pipeline, request, route, queue, not pinned)
        return None

    async def _wait_to_open(self, topic: str, choice: QueueChoice, deadline: float) -> None:
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            await self._routes.find(topic, deadline)
            return
        pinned = route.pinned(*choice)
        name, _ = pinned or route.next_slot(self.is_up)
        pipeline = self.pipelines[name]
        if pipeline.group.has_passed(deadline):
            raise pipeline.group.unavailable()
        may_move = not pinned and len(route.layout.shares) > 1
        with trio.move_on_at(pipeline.group.put_off(deadline)) as waiting:
            async with background() if may_move else nullcontext() as nursery:
                if nursery is not None:
                    nursery.start_soon(self._cancel_when_down, name, waiting)
                await (pipeline.wait() if name in route.confirmed else self._routes.confirm(route, name, math.inf))

    async def _cancel_when_down(self, name: str, waiting: trio.CancelScope) -> None:
        while not waiting.cancel_called:
            await trio.sleep(_RECONSIDER_S)
            if not self.is_up(name):
                waiting.cancel()

    def _batch_for(
        self, request: SendRequest, route: Route, queue: int, rule: Rule, dedup_key: str | None, *, round_robin: bool
    ) -> Batch:
        if not round_robin:
            return request.batch_for(route.topic, queue, rule, dedup_key)
        lane = lane_of(route.topic, rule)
        if (previous := self.unkeyed_batches.get(lane)) is not None:
            route.unkeyed_sent += previous.count or len(previous.bodies)
        batch = self.unkeyed_batches[lane] = request.open_batch(route.topic, queue, rule, None, shared=True)
        batch.limit = route.advance()
        return batch

    def is_up(self, name: str) -> bool:
        group = self._cluster.groups.get(name)
        pipeline = self.pipelines.get(name)
        return group is not None and group.leader is not None and not (pipeline and pipeline.stalled)

    def unfinished(self) -> list[SendRequest]:
        return [request for pipeline in self.pipelines.values() for request in pipeline.unfinished()]

    async def flush(self) -> None:
        """Wait until every request so far has finished."""
        await trio.lowlevel.checkpoint()
        for request in self.unfinished():
            await request.finished.wait()

    def close(self, owner: str) -> None:
        self._refusal = f"the {owner} is closed. Use it inside its `with` block."
        for pipeline in self.pipelines.values():
            pipeline.close(f"the {owner} was closed")

    # What the pipelines report

    def opened(self, request: SendRequest) -> None:
        pass

    def sealed(self, request: SendRequest) -> None:
        pass

    def finished(self, request: SendRequest, failure: Error | None) -> None:
        if failure is not None:
            for batch in request.batches:
                if isinstance(batch.outcome, NotFound | InvalidRequest | AccessDenied):  # its route may be stale
                    self._known.pop(batch.topic, None)
        for batch in request.batches:
            if not (callbacks := batch.callbacks):
                continue
            batch.callbacks = []
            for on_done, pending in callbacks:
                try:
                    on_done(pending)
                except Exception as error:  # noqa: BLE001 - raised in the program's own task instead
                    self.callback_error = self.callback_error or error


class ChainedSender(Sender):
    """A sender in which a failure stops all that is not sent yet, in every group. It counts what is stored."""

    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery) -> None:
        super().__init__(cluster, routes, nursery)
        self.failure: Error | None = None
        self.possibly_stored = 0  # no message after the first this many is stored
        self.duplicates = 0
        self._chained = True
        self._sealed = 0
        self._broken = False
        self._spans: dict[SendRequest, _PutRange] = {}  # of the requests that are not known to be stored

    @property
    def stored(self) -> int:
        return min((span.at_open for span in self._spans.values()), default=self._sealed)

    def put_so_far(self) -> int:
        requests = [pipeline.open for pipeline in self.pipelines.values() if pipeline.open is not None]
        return self._sealed + sum([len(batch.bodies) for request in requests for batch in request.batches])

    def opened(self, request: SendRequest) -> None:
        self._spans[request] = _PutRange(self.put_so_far())

    def sealed(self, request: SendRequest) -> None:
        self._sealed += request.messages
        self._spans[request].at_seal = self.put_so_far()

    def finished(self, request: SendRequest, failure: Error | None) -> None:
        if failure is None or isinstance(failure, UnknownOutcome):
            self.possibly_stored = max(self.possibly_stored, self._spans[request].at_seal)
        if failure is None:
            del self._spans[request]
            if request.has_dedup_keys:
                self.duplicates += sum([batch.duplicates() for batch in request.batches])
        self.failure = self.failure or failure
        super().finished(request, failure)
        if failure is not None and not self._broken:
            self._broken = True
            self.give_up(failure)
            for pipeline in self.pipelines.values():
                if pipeline.group is not request.group:
                    pipeline.drop_unsent(f"an earlier one failed: {failure}")

    def give_up(self, failure: Error) -> None:
        """Take no more messages, since one could not be added after its caller had moved on."""
        self.failure = self.failure or failure
        self._refusal = f"this message was not stored, since an earlier one failed: {self.failure}"
