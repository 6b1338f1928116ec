"""One producer over the whole cluster: which group, request and batch each message goes in."""

import math
from contextlib import nullcontext
from typing import Any

import trio

from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, Batch, Request, Rule, can_share, lane_of
from mqcluster.client.producer.records import Draft
from mqcluster.client.producer.send_pipeline import SendPipeline
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.routes import Place, Route, Routes, Slot
from mqcluster.protocol.batch import Attributes, queue_for_key
from mqcluster.protocol.errors import AccessDenied, Error, InvalidRequest, NotFound, Refused, UnknownOutcome
from mqcluster.protocol.limits import check_body_size
from mqcluster.protocol.util.tasks import background

# A message without a key waits this long for one group, and then looks whether another is doing better.
_RECONSIDER_S = 0.25

Choice = tuple[Place, str | None, str | None]  # what picks a queue: the caller, a shard key, a deduplication key


class Sender:
    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery) -> None:
        self.turns: dict[Any, Batch] = {}  # by `lane_of`, the batch whose turn it is to take messages without a key
        self.outboxes: dict[str, SendPipeline] = {}
        self._cluster, self._routes, self._known, self._nursery = cluster, routes, routes.known, nursery
        self.callback_error: Exception | None = None
        self._chained = False
        self._refusal: str | None = None

    def outbox(self, group: BrokerGroup) -> SendPipeline:
        if group.name not in self.outboxes:
            self.outboxes[group.name] = SendPipeline(group, self, chained=self._chained)
            self._nursery.start_soon(self.outboxes[group.name].run)
        return self.outboxes[group.name]

    def join_labelled(self, topic: str, body: bytes, labels: tuple[Attributes, int], timeout_s: float) -> Batch | None:
        """A short cut for `join`: one more undelayed message with attributes, if its batch is open and has room."""
        attributes, size_bytes = labels
        try:
            if (shard_key := attributes[2]) is not None:
                slots = self._known[topic].slots
                name, queue = slots[queue_for_key(shard_key, len(slots))]
                batch = self.outboxes[name].open.last[topic][queue]  # type: ignore[union-attr]
            elif len((batch := self.turns[topic]).bodies) >= batch.limit:
                return None
        except (KeyError, AttributeError):
            return None
        request, size_bytes = batch.request, size_bytes + len(body) + MESSAGE_COST_BYTES
        fits = size_bytes <= request.room_bytes if self._chained else request.takes(body, size_bytes, timeout_s)
        if not fits or len(body) > batch.group.max_body_bytes or len(batch.attributes) != len(batch.bodies):
            return None
        request.room_bytes -= size_bytes
        batch.attributes.append(attributes)
        batch.bodies.append(body)
        return batch

    def join(self, topic: str, draft: Draft, timeout_s: float) -> Batch | None:
        """Add a message to an open request, if one will take it, as the last of the batch that is returned."""
        body, attributes, size_bytes, place, dedup_key, rule = draft
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            return None
        pinned = route.pinned(place, attributes[2], dedup_key)
        batch = None if pinned else self.turns.get(lane_of(topic, rule))
        if not (
            batch is not None
            and len(batch.bodies) < batch.limit
            and can_share(batch.rule, rule)
            and batch.request.takes(body, size_bytes, timeout_s)
        ):
            name, queue = pinned or route.next_slot(self._is_up)
            request = self.outboxes[name].open if name in self.outboxes and name in route.confirmed else None
            if request is None or not request.takes(body, size_bytes, timeout_s):
                return None
            batch = self._batch_for(request, route, queue, rule, dedup_key, in_turn=not pinned)
        batch.append(body, attributes, size_bytes, rule)
        return batch

    def add_now(self, topic: str, draft: Draft, timeout_s: float, deadline: float) -> tuple[Batch, int] | None:
        """Add a message to an open request or a new one, if that needs no wait. Return its batch and its place."""
        if (batch := self.join(topic, draft, timeout_s)) is not None:
            return batch, len(batch.bodies) - 1
        body, attributes, size_bytes, place, dedup_key, rule = draft
        if (found := self._open(topic, (place, attributes[2], dedup_key), len(body), timeout_s, deadline)) is None:
            return None
        outbox, request, route, queue, in_turn = found
        batch = self._batch_for(request, route, queue, rule, dedup_key, in_turn=in_turn)
        batch.append(body, attributes, size_bytes, rule)
        if outbox.idle and outbox.last_messages == 1 and not self._chained:
            outbox.seal()  # a lone sender has nobody to wait for
        else:
            outbox.wake()
        return batch, 0

    async def add(self, topic: str, draft: Draft, timeout_s: float) -> tuple[Batch, int]:
        deadline = trio.current_time() + timeout_s
        while (added := self.add_now(topic, draft, timeout_s, deadline)) is None:
            await self._wait_to_open(topic, (draft[3], draft[1][2], draft[4]), deadline)
        return added

    async def add_whole(
        self,
        topic: str,
        contents: tuple[list[bytes], list[Attributes], int],
        choice: Choice,
        rule: Rule,
        timeout_s: float,
    ) -> Batch:
        """Add (bodies, attributes, size) as a batch of their own."""
        deadline = trio.current_time() + timeout_s
        largest_bytes = max(map(len, contents[0]))
        while (found := self._open(topic, choice, largest_bytes, timeout_s, deadline)) is None:
            await self._wait_to_open(topic, choice, deadline)
        outbox, request, route, queue, in_turn = found
        if in_turn:
            route.take_turn()
        batch = request.open_batch(topic, queue, rule, choice[2], shared=False)
        batch.bodies, batch.attributes, size_bytes = contents
        request.room_bytes -= size_bytes
        outbox.wake()
        return batch

    async def choose(self, topic: str, draft: Draft, deadline: float) -> Slot:
        """Say where a message would go, for a caller that must know beforehand."""
        route = await self._routes.find(topic, deadline)
        if (slot := route.pinned(draft[3], draft[1][2], draft[4])) is None:
            slot = route.next_slot(self._is_up)
            route.take_turn()
        return slot

    def _open(
        self, topic: str, choice: Choice, body_bytes: int, timeout_s: float, deadline: float
    ) -> tuple[SendPipeline, Request, Route, int, bool] | None:
        """Return an empty request, with the queue and whether it has its turn, unless that needs a wait."""
        if self._refusal is not None:
            raise Refused(self._refusal)
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            return None
        pinned = route.pinned(*choice)
        name, queue = pinned or route.next_slot(self._is_up)
        outbox = self.outboxes.get(name) or self.outbox(self._cluster.group(name))
        check_body_size(body_bytes, outbox.group.max_body_bytes)
        if name in route.confirmed and (request := outbox.new_request(timeout_s, deadline)) is not None:
            return outbox, request, route, queue, not pinned
        return None

    async def _wait_to_open(self, topic: str, choice: Choice, deadline: float) -> None:
        if not isinstance(topic, str) or (route := self._known.get(topic)) is None:
            await self._routes.find(topic, deadline)
            return
        name, _ = (pinned := route.pinned(*choice)) or route.next_slot(self._is_up)
        outbox = self.outboxes[name]
        if trio.current_time() >= deadline:
            raise outbox.group.unavailable()
        may_move = not pinned and len(route.layout.shares) > 1
        with trio.move_on_at(deadline) as waiting:
            async with background() if may_move else nullcontext() as nursery:
                if nursery is not None:
                    nursery.start_soon(self._cancel_when_down, name, waiting)
                await (outbox.wait() if name in route.confirmed else self._routes.confirm(route, name, math.inf))

    async def _cancel_when_down(self, name: str, waiting: trio.CancelScope) -> None:
        while not waiting.cancel_called:
            await trio.sleep(_RECONSIDER_S)
            if not self._is_up(name):
                waiting.cancel()

    def _batch_for(
        self, request: Request, route: Route, queue: int, rule: Rule, dedup_key: str | None, *, in_turn: bool
    ) -> Batch:
        if not in_turn:
            return request.batch_for(route.topic, queue, rule, dedup_key)
        lane = lane_of(route.topic, rule)
        if (previous := self.turns.get(lane)) is not None:
            route.spread += previous.count or len(previous.bodies)
        batch = self.turns[lane] = request.open_batch(route.topic, queue, rule, None, shared=True)
        batch.limit = route.take_turn()
        return batch

    def _is_up(self, name: str) -> bool:
        group, outbox = self._cluster.groups.get(name), self.outboxes.get(name)
        return group is not None and group.leader is not None and not (outbox and outbox.stalled)

    async def flush(self) -> None:
        """Wait until every request so far has finished."""
        await trio.lowlevel.checkpoint()
        for request in [request for outbox in self.outboxes.values() for request in outbox.unfinished()]:
            await request.finished.wait()

    def close(self, owner: str) -> None:
        self._refusal = f"the {owner} is closed. Use it inside its `with` block."
        for outbox in self.outboxes.values():
            outbox.close(f"the {owner} was closed")

    # What the outboxes report

    def opened(self, request: Request) -> None:
        pass

    def sealed(self, request: Request) -> None:
        pass

    def finished(self, request: Request, failure: Error | None) -> None:
        for batch in request.batches if failure else ():
            if isinstance(batch.outcome, NotFound | InvalidRequest | AccessDenied):
                self._known.pop(batch.topic, None)
        for batch in request.batches:
            callbacks, batch.callbacks = batch.callbacks, []
            for on_done, pending in callbacks:
                try:
                    on_done(pending)
                except Exception as error:  # noqa: BLE001 - raised in the program's own task instead
                    self.callback_error = self.callback_error or error


class ChainedSender(Sender):
    """A failure stops all that has not been sent, in every group. It keeps account of what is stored."""

    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery) -> None:
        super().__init__(cluster, routes, nursery)
        self.failure: Error | None = None
        self.possibly_stored = 0  # no message after the first this many is stored
        self._chained = True
        self._sealed, self._broken = 0, False
        # For each request that is not known to be stored, how many messages had been put when it opened and closed.
        self._spans: dict[Request, list[int]] = {}

    @property
    def stored(self) -> int:
        return min((first for first, _ in self._spans.values()), default=self._sealed)

    def _put_so_far(self) -> int:
        requests = [outbox.open for outbox in self.outboxes.values() if outbox.open is not None]
        return self._sealed + sum([len(batch.bodies) for request in requests for batch in request.batches])

    def opened(self, request: Request) -> None:
        self._spans[request] = [self._put_so_far(), 0]

    def sealed(self, request: Request) -> None:
        self._sealed += request.messages
        self._spans[request][1] = self._put_so_far()

    def finished(self, request: Request, failure: Error | None) -> None:
        if failure is None or isinstance(failure, UnknownOutcome):
            self.possibly_stored = max(self.possibly_stored, self._spans[request][1])
        if failure is None:
            del self._spans[request]
        self.failure = self.failure or failure
        super().finished(request, failure)
        if failure is not None and not self._broken:
            self._broken = True
            self.give_up(failure)
            for outbox in self.outboxes.values():
                if outbox.group is not request.group:
                    outbox.drop_unsent(f"an earlier one failed: {failure}")

    def give_up(self, failure: Error) -> None:
        """Take no more messages, since one could not be added after its caller had moved on."""
        self.failure = self.failure or failure
        self._refusal = f"this message was not stored, since an earlier one failed: {self.failure}"
