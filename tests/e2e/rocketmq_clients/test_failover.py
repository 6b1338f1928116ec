"""The leader changes under Java producers and consumers. `pytest -s` shows the pauses."""

import json
from collections import Counter

import pytest
from e2e.rocketmq_clients.programs import VERSIONS
from e2e.rocketmq_clients.targets import REAL

pytestmark = pytest.mark.skipif(REAL, reason="these tests change mqcluster's leader")

# Waiting for a new route would take about 25 s, since a client polls as it starts and then every 30 s.
PAUSE_MS = 12_000


def disturb(jvm_of, scenario, change):
    """Call `change()` in the middle of a scenario, on all versions at once. Return the runs."""
    runs = [jvm_of(version).start(scenario) for version in VERSIONS]
    for run in runs:
        run.meet()
    change()
    for run in runs:
        run.go_on()
    return runs


def test_a_former_leader_serves_the_clients_that_still_use_it(target, jvm_of, native):
    follower = min(set(target.group.addresses) - {native.admin.status()[0].leader})
    for run in disturb(jvm_of, "Failover.staleRoutes", lambda: native.admin.transfer(follower)):
        assert int(run.meet()) < PAUSE_MS
        run.go_on()
        run.expect_pass()


def test_a_killed_leader_loses_and_repeats_nothing_and_the_clients_do_not_wait_for_a_new_route(target, jvm_of, native):
    pauses_ms = []
    for run in disturb(jvm_of, "Failover.sendAndConsume", lambda: target.group.kill(native.admin.status()[0].leader)):
        figures = json.loads(run.meet())
        with native.subscribe(run.name, idle=0) as messages:
            stored = Counter(message.body.decode() for message in messages if message.body != b"warm-up")
        assert set(figures.pop("acknowledged").split()) <= stored.keys()
        assert [body for body, count in stored.items() if count > 1] == []
        print(run.name, figures)
        pauses_ms += figures["producer_pause_ms"], figures["consumer_pause_ms"]
    assert max(pauses_ms) < PAUSE_MS
