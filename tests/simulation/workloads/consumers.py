"""A consumer group whose members fail messages, leave and die, while retention cuts the log behind them.

In the end it has handled every message, and no leader has delivered one that it knew to be acknowledged.
No member has been told that it acknowledged a message in time, if another was leased that message meanwhile.
"""

from operator import itemgetter
from typing import NamedTuple

import trio
from simulation.checker import require
from simulation.connections import Client
from simulation.scene import QUEUES, TOPIC

from mqcluster.protocol.groups import EVERYTHING, ORDERED, STAYING, UNORDERED, Failure, JoinInfo, StreamRanges
from mqcluster.protocol.requests.groups import RedriveDeadLetters, ResetGroup, UpdateGroup
from mqcluster.protocol.requests.members import Acknowledge, Claim, Heartbeat, Poll
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.tasks import background

_GROUP = "billing"
_WHEN = itemgetter(0, 1)


class Delivered(NamedTuple):
    """A message that a member holds."""

    stream: int
    offset: int
    attempt: int
    body: bytes


class Settled(NamedTuple):
    """When an acknowledgement was answered."""

    term: int
    at: float


def _messages_in(poll, blob):
    for batch in poll.batches:
        unpacked = Unpacked(blob[: batch.size_bytes], batch.columns_bytes, batch.first_id)
        blob = blob[batch.size_bytes :]
        offsets = batch.offsets or range(batch.first_offset, batch.first_offset + batch.messages)
        for index, offset in enumerate(offsets):
            origins = unpacked.columns.origins
            yield Delivered(batch.stream, offset, origins[index][1] if origins else 1, unpacked.bodies[index])


def _each_of(named):
    for stream, epoch, bounds in named:
        for start, end in ranges.pairs(bounds):
            yield from ((stream, epoch, offset) for offset in range(start, end))


def _as_ranges(messages):
    bounds = {}
    for stream, epoch, offset in messages:
        ranges.add_range(bounds.setdefault((stream, epoch), []), offset, offset + 1)
    return tuple(StreamRanges(*place, tuple(each)) for place, each in bounds.items())


class Member:
    """What a member remembers between its requests."""

    def __init__(self, join):
        self.join = join
        self.identity = (0, join.member_id, 0)  # the subscription, the member and its session
        self.polls = 0
        self.held = {}  # by stream, epoch and offset: the message, or None for one that was passed over

    async def sync(self, client):
        reply = await client.ask(Heartbeat(self.join, self.identity[2]))
        while reply.sync_id:
            reply = await client.ask(
                Heartbeat(self.join, self.identity[2], Claim(reply.sync_id, _as_ranges(self.held)))
            )
        self.identity = (reply.subscription_id, self.join.member_id, reply.session)
        if reply.held is not None:
            still_held = set(_each_of(reply.held))
            self.held = {named: message for named, message in self.held.items() if named in still_held}


class Billing:
    """The group, and what its members have done."""

    def __init__(self, scene):
        self._scene = scene
        self._handled = set()
        self._settled = {}  # by stream and offset
        self._last_lease = {}  # by stream and offset: the term and the time, and the member
        self._order = scene.rng.choice((UNORDERED, UNORDERED, ORDERED))
        self._owed_from = None  # each queue's first offset when the group subscribed
        self._timers_wait = False
        scene.world.entry_watchers.append(self._note_entry)

    def _note_entry(self, broker):
        machine = broker.machine
        self._timers_wait = next(machine.schedule.batches_by_due(), None) is not None
        if self._owed_from is None and (found := machine.consumer_groups.subscriptions.find(_GROUP, TOPIC, "")):
            self._owed_from = [machine.queues.span(found.topic_id, queue).start for queue in QUEUES]

    async def run(self):
        scene = self._scene
        operator = await scene.client_with_topic(TOPIC, len(QUEUES))
        await operator.ask(UpdateGroup(_GROUP, scene.rng.randrange(2), (50,), None, None, scene.token()))
        await operator.ask(ResetGroup(_GROUP, TOPIC, 0, scene.token()))
        async with background() as nursery:
            for name in ("m", "n"):
                nursery.start_soon(self._be_member, name)
            while scene.senders or self._timers_wait or self._unhandled():
                await trio.sleep(scene.rng.random() * 2 if scene.busy else 0.4)
                await operator.ask(RedriveDeadLetters(_GROUP, None, scene.token()))

    def _unhandled(self):
        owed = {body for queue in QUEUES for body in self._scene.bodies_in(queue)[self._owed_from[queue] :]}
        return owed - self._handled

    async def _be_member(self, name):
        scene = self._scene
        client = Client(scene.world)
        member = Member(JoinInfo(_GROUP, TOPIC, "", name, *EVERYTHING, 0, STAYING, self._order))
        while True:
            await member.sync(client)
            if await self._poll(client, member):
                await self._settle(client, member)
            await scene.pause(0.5)
            if scene.busy and scene.rng.random() < 0.2:
                if scene.rng.random() < 0.5:
                    client.disconnect()
                await scene.pause(2)

    async def _poll(self, client, member):
        """Return whether the member holds anything."""
        world = self._scene.world
        asked_at = world.now
        member.polls += 1
        poll, blob, term = await client.exchange(Poll(*member.identity, member.polls, 50, 0, follows_keys=True))
        delivered = {(message.stream, message.offset): message for message in _messages_in(poll, blob)}
        for stream, epoch, offset in _each_of(poll.leased):
            member.held[stream, epoch, offset] = message = delivered.get((stream, offset))
            lease = (term, world.now, member)
            self._last_lease[stream, offset] = max(lease, self._last_lease.get((stream, offset), lease), key=_WHEN)
            if message is not None and (settled := self._settled.get((stream, offset))) is not None:
                require(settled.term > term or settled.at >= asked_at, "an acknowledgement holds", message.body)
        return bool(member.held)

    async def _settle(self, client, member):
        scene = self._scene
        acks = []
        failures = []
        releases = []
        for (stream, epoch, offset), message in member.held.items():
            luck = scene.rng.random() if scene.busy and message is not None else 1
            if luck < 0.15:
                failure = Failure(stream, epoch, offset, message.attempt, luck < 0.03, "it failed")
                wish = scene.rng.choice(({}, {}, {"delay_ms": scene.rng.randrange(300)}, {"rejected": True}))
                failures.append(failure._replace(**wish))
            elif luck < 0.2:
                releases.append((stream, epoch, offset))
            elif luck > 0.25:  # the rest are left for later
                acks.append((stream, epoch, offset))
        for named in releases:
            del member.held[named]
        rivals = [self._last_lease[stream, offset] for stream, _, offset in acks]
        request = Acknowledge(*member.identity, tuple(failures[:256]), _as_ranges(acks), _as_ranges(releases))
        self._handled.update(member.held[named].body for named in acks if member.held[named] is not None)
        reply, _, term = await client.exchange(request)
        if reply.is_postponed:
            return
        for failure, result in zip(failures, reply.failure_results, strict=False):
            named = (failure.stream, failure.epoch, failure.position)
            if result < 0:
                del member.held[named]
            else:
                member.held[named] = member.held[named]._replace(attempt=failure.attempt + 1)
        for (stream, epoch, offset), (_, _, last_holder) in zip(acks, rivals, strict=True):
            del member.held[stream, epoch, offset]
            if not reply.was_late:
                require(last_holder is member, "a message is with one member at a time", (stream, offset))
                self._settled.setdefault((stream, offset), Settled(term, scene.world.now))
                scene.totals["consumed messages"] += 1


async def consumers(scene):
    await Billing(scene).run()
