"""Links between simulated brokers. Like TCP, a link keeps order and loses messages only by closing."""

from collections import deque

from mqcluster.replication.raft.messages import unpack_message

_CLOSED = None


class Lane:
    """One direction of a link. `ends` is the receiver's table of links, which lists it while it is open there."""

    def __init__(self, source, target, ends):
        self.source, self.target, self.ends = source, target, ends
        self.peer = source.id
        self.queue = deque()
        self.closed = False
        self.back = None


class Network:
    def __init__(self, world):
        self.blocked = set()  # of (source address, target address)
        self.latency_s = 0.002
        self._world = world

    def reaches(self, one, other):
        return (one.address, other.address) not in self.blocked and (other.address, one.address) not in self.blocked

    def connect(self, caller, callee):
        out, back = Lane(caller, callee, callee.accepted), Lane(callee, caller, caller.dialled)
        out.back, back.back = back, out
        if (former := callee.accepted.get(caller.id)) is not None:
            self.close(former)
        caller.dialled[callee.id], callee.accepted[caller.id] = out, back

    def send(self, lane, message):
        if not lane.closed:
            lane.queue.append(message)
            self._world.after(self._world.rng.random() * self.latency_s, self._deliver, lane)

    def close(self, lane):
        """Close a link. In each direction, some of what is under way may still arrive."""
        for side in (lane, lane.back):
            if not side.closed:
                for _ in range(self._world.rng.randint(0, len(side.queue))):
                    side.queue.pop()
                self.send(side, _CLOSED)
                side.closed = True

    def release(self):
        """Move what a block or a pause has held up."""
        for broker in self._world.running():
            for lane in (*broker.dialled.values(), *broker.accepted.values()):
                for _ in lane.back.queue:
                    self._world.after(self._world.rng.random() * self.latency_s, self._deliver, lane.back)

    def _deliver(self, lane):
        target = lane.target
        if target.paused or (lane.source.address, target.address) in self.blocked:
            return
        if lane.queue and lane.ends.get(lane.peer) is lane.back:
            message = lane.queue.popleft()
            if message is _CLOSED:
                target.hang_up(lane.ends, lane.peer)
            else:
                head, blob = message
                target.replica.receive(lane.peer, unpack_message(head), blob)
            target.advance()
