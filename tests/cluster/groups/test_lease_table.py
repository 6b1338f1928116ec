"""The lease table and the key order, against a model that keeps a record for each message."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mqcluster.cluster.leader.sharing.key_order import Appetite, KeyOrder
from mqcluster.cluster.leader.sharing.lease_table import LeaseTable
from mqcluster.protocol.util import ranges

MEMBERS = st.sampled_from("ABC")
STREAMS = (0, 2)
SETTLED = "settled"


def bounds_of(offsets):
    bounds = []
    for offset in offsets:
        ranges.add_range(bounds, offset, offset + 1)
    return bounds


def offsets_of(bounds):
    return {offset for start, end in ranges.pairs(bounds) for offset in range(start, end)}


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["lease", "settle", "release", "keep"]), MEMBERS, st.sets(st.integers(0, 15))),
        max_size=20,
    )
)
def test_a_message_is_free_or_with_one_member_or_settled(steps):
    table = LeaseTable()
    model = {}
    for action, member, offsets in steps:
        own = {offset for offset, state in model.items() if state == member}
        if action == "lease":
            assert table.lease(member, 0, bounds_of(offsets)) == bounds_of(offsets - model.keys())
            model = dict.fromkeys(offsets, member) | model
        elif action == "settle":
            assert table.settle(member, 0, bounds_of(offsets)) == (offsets <= own)
            model |= dict.fromkeys(offsets & own, SETTLED)
        else:
            if action == "release":
                table.release(member, 0, bounds_of(offsets))
            else:
                table.release_all_but(member, {0: bounds_of(offsets)})
            for offset in own & offsets if action == "release" else own - offsets:
                del model[offset]
        assert table.free(0, 0, 16) == bounds_of(set(range(16)) - model.keys())
        held = {offset: state for offset, state in model.items() if state != SETTLED}
        assert [table.holder(0, offset) for offset in range(16)] == [held.get(offset) for offset in range(16)]
        assert set(table.holders) == set(held.values())


class OrderedGroup:
    """A table with a key order, and the same messages in a list, in the order of the log."""

    def __init__(self):
        self.table = LeaseTable()
        self.table.key_order = KeyOrder()
        self.keys = {}  # by stream and offset
        self.states = {}  # of those that are not free

    def add(self, stream, keys):
        start = self.table.key_order.known_to(stream)
        self.table.add_keys(stream, start, keys)
        self.keys |= {(stream, offset): key for offset, key in enumerate(keys, start)}

    def fail_over(self):
        """Learn the keys again, after the members have said what they hold."""
        self.table.key_order = KeyOrder()
        for message, key in self.keys.items():
            self.table.add_keys(*message, [None if self.states.get(message) == SETTLED else key])

    def poll(self, member, appetite):
        chosen = self.table.key_order.choose(member, appetite)
        messages = {(stream, offset) for stream, bounds in chosen.items() for offset in offsets_of(bounds)}
        keys = [self.keys[message] for message in messages if self.keys[message] is not None]
        assert len(keys) <= appetite.messages
        assert appetite.follows_keys or len(set(keys)) == len(keys)
        assert messages or not any(line[0] is None for line in self.lines().values()), "a free key must not wait"
        for stream, bounds in chosen.items():
            assert self.table.lease(member, stream, bounds) == bounds
        self.states |= dict.fromkeys(messages, member)

    def settle_first(self, member):
        if message := next((each for each in self.keys if self.states.get(each) == member), None):
            assert self.table.settle(member, message[0], (message[1], message[1] + 1))
            self.states[message] = SETTLED

    def drop(self, member):
        self.table.release_all_but(member, {})
        self.states = {message: state for message, state in self.states.items() if state != member}

    def lines(self):
        """Return, for each key, who has each of its messages that are not settled."""
        lines = {}
        for message, key in self.keys.items():
            if key is not None and self.states.get(message) != SETTLED:
                lines.setdefault(key, []).append(self.states.get(message))
        return lines


APPETITES = st.builds(Appetite, st.integers(1, 6), st.booleans(), st.none() | st.integers(1, 2))
STEPS = st.one_of(
    st.tuples(
        st.just("add"), st.sampled_from(STREAMS), st.lists(st.sampled_from([*"wxyz", None]), min_size=1, max_size=5)
    ),
    st.tuples(st.just("poll"), MEMBERS, APPETITES),
    st.tuples(st.sampled_from(["settle_first", "settle_first", "drop"]), MEMBERS),
    st.tuples(st.just("fail_over")),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_a_key_is_with_one_member_which_has_its_first_messages_whatever_their_queues(steps):
    group = OrderedGroup()
    for action, *arguments in steps:
        getattr(group, action)(*arguments)
        for line in group.lines().values():
            held = len(line) - line.count(None)
            assert line == [line[0]] * held + [None] * (len(line) - held)
