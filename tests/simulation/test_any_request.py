"""No request, with any values and in any order, makes a broker raise or its replicas differ.

For a long run: MQCLUSTER_TEST_EFFORT=50 pytest tests/simulation/test_any_request.py --timeout 0
"""

import gc
import os
import sys
from contextlib import ExitStack
from itertools import product
from random import Random

import pytest
from hypothesis import HealthCheck, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from simulation.furnished import APPLICATION, FurnishedGroup
from simulation.guards import without
from simulation.request_values import replaced, type_info
from simulation.scene import make_batch

from mqcluster.cluster.auth.users import PEER
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.limits import MAX_ATTRIBUTE_BYTES, MAX_BATCH_MESSAGES, MAX_BODY_BYTES
from mqcluster.protocol.requests import name_server
from mqcluster.protocol.requests.brokers import RemoveBroker
from mqcluster.protocol.requests.catalog import REQUESTS
from mqcluster.protocol.requests.produce import DelayBy, Half, Send
from mqcluster.protocol.requests.replication import ConfirmPiece
from mqcluster.protocol.requests.rocketmq import SendBack
from mqcluster.protocol.requests.sessions import Abandon, Ping, Watch

EFFORT = int(os.environ.get("MQCLUSTER_TEST_EFFORT", "1"))
DECLARATIONS = [
    each for each in REQUESTS.values() if each.__module__ != name_server.__name__ or each is name_server.ListClients
]
NEVER_ANSWERED = (Abandon, ConfirmPiece, Ping, Watch)
READS = [each for each in DECLARATIONS if not each.writes]
WRITES = [each for each in DECLARATIONS if each.writes]
SEEDS = st.integers(0, 2**32).map(Random)


def read_everything(group, rng):
    situation = group.situation(rng)
    for declaration in READS:
        group.send_plain(situation.likely(type_info(declaration)), situation, rng.choice((PEER, APPLICATION)))
    for broker in group.running():
        broker.service.metrics()


def try_every_edge(declaration, seed):
    """Send the request with each edge of each field, for each subscription, and let all that this sets up fall due.

    Return whether any was accepted.
    """
    rng = Random(seed)
    kind = type_info(declaration)
    with FurnishedGroup(3 if declaration is RemoveBroker else 1) as group:
        group.furnish()
        situation = group.situation(rng)
        edges = [*situation.edges(kind, situation.likely(kind)), *[((), None)] * 3]
        for (path, edge), number in product(edges, range(len(group.subscriptions()))):
            situation = group.situation(rng, number)
            plain = situation.likely(kind)
            plain = replaced(plain, path, edge) if path else plain
            try:
                group.send_plain(plain, situation)
                group.run(0.005)
            except Exception as error:
                error.add_note(f"The last request was {declaration.__name__}{plain[1:]!r:.1000}")
                raise
        group.finish_writes()
        group.run(0.5)
        read_everything(group, rng)
        group.disconnect()
        group.skip_backlogs()
        group.move_time(400 * 86_400)
        group.run(2.2)
        group.check_replicas()
    return declaration in group.accepted


@pytest.mark.parametrize("declaration", DECLARATIONS, ids=lambda each: each.__name__)
def test_every_edge_of_every_field(declaration):
    accepted = [try_every_edge(declaration, seed) for seed in range(EFFORT)]
    assert any(accepted) or declaration in NEVER_ANSWERED, "All were refused. Give `Situation` values that fit."


@pytest.mark.skipif(EFFORT == 1, reason="only in a long run")
@pytest.mark.parametrize("rule", [None, DelayBy(3_600_000), DelayBy(None), Half("name", DelayBy(1))])
@pytest.mark.parametrize(
    ("count", "body_bytes", "tag_bytes"),
    [(4, MAX_BODY_BYTES, 0), (MAX_BATCH_MESSAGES, 0, 0), (500, 0, MAX_ATTRIBUTE_BYTES)],
)
def test_the_duties_commands_fit_after_a_send_at_the_limits(count, body_bytes, tag_bytes, rule):
    columns = Columns(
        tags=["t" * tag_bytes] * count if tag_bytes else None,
        dues=list(range(3_600_000, 3_600_000 + count)) if rule == DelayBy(None) else None,
    )
    header, payload = make_batch("orders", 0, [bytes(body_bytes)] * count, columns, rule=rule)
    rng = Random(0)
    with FurnishedGroup(1) as group:
        group.furnish()
        _, producer_id, sequence, *_ = group.situation(rng).likely(type_info(Send))
        group.send(Send(producer_id, sequence, sequence, False, (header,)), payload)
        group.finish_writes()
        read_everything(group, rng)
        for skipped_s in (1800, 400 * 86_400):  # first retention moves what waits, and then it falls due
            group.skip_backlogs()
            group.move_time(skipped_s)
            group.run(2.2)
        group.check_replicas()
    gc.collect()  # the checker has kept a copy of every record


@pytest.mark.plants_bugs
def test_it_notices_a_guard_that_is_removed():
    with without("a send-back's queue is checked"), pytest.raises(AssertionError, match="a command fits"):
        try_every_edge(SendBack, 0)


class AnyRequests(RuleBasedStateMachine):
    """Hypothesis chooses the steps, and shrinks a failure to the few that matter."""

    def __init__(self):
        super().__init__()
        self._exits = ExitStack()
        self.group = self._exits.enter_context(FurnishedGroup(3))
        self.group.furnish()

    def teardown(self):
        with self._exits:
            if sys.exception() is None:
                self.group.run(1.2)
                self.group.check_replicas()

    def _send(self, declaration, rng, at_an_edge):
        kind = type_info(declaration)
        situation = self.group.situation(rng)
        plain = situation.likely(kind)
        if at_an_edge and (edges := list(situation.edges(kind, plain))):
            plain = replaced(plain, *rng.choice(edges))
        note(f"{declaration.__name__}{plain[1:]!r:.1000}")
        self.group.send_plain(plain, situation, APPLICATION if rng.random() < 0.15 else PEER)

    @rule(declaration=st.sampled_from(DECLARATIONS), rng=SEEDS, at_an_edge=st.booleans())
    def request(self, declaration, rng, at_an_edge):
        self._send(declaration, rng, at_an_edge)
        self.group.run(0.02)

    @rule(rng=SEEDS)
    def overlapping_requests(self, rng):
        for declaration in rng.sample([*DECLARATIONS, *WRITES, *[Send] * 8], 12):
            self._send(declaration, rng, rng.random() < 0.4)
            self.group.run(rng.choice((0, 0.005)))

    @rule(rng=SEEDS)
    def every_read(self, rng):
        read_everything(self.group, rng)

    @rule(skipped_s=st.sampled_from((0, 61, 3700, 31 * 86_400, 400 * 86_400)))
    def duties(self, skipped_s):
        self.group.move_time(skipped_s)
        self.group.run(1.1)

    @rule()
    def skip_backlogs(self):
        self.group.skip_backlogs()

    @rule(restart=st.booleans())
    def lose_connections(self, restart):
        self.group.disconnect()
        if restart:
            leader = self.group.leader()
            self.group.rng.choice(self.group.running()).checkpoint()
            self.group.run(0.05)
            leader.crash()
            leader.start()


TestAnyRequests = AnyRequests.TestCase
TestAnyRequests.settings = settings(
    max_examples=15 * EFFORT, stateful_step_count=25, suppress_health_check=list(HealthCheck)
)
