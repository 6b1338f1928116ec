"""The leader is killed under Java producers and consumers with default settings. `pytest -s` shows the pauses."""

import json

import pytest
from rocketmq_clients.programs import VERSIONS
from rocketmq_clients.targets import REAL

# A client that had to wait for its next route poll would take over 20 s: it polls on starting, then every 30 s.
PAUSE_MS = 12_000


@pytest.mark.skipif(REAL, reason="it kills one of mqcluster's brokers")
def test_nothing_acknowledged_is_lost_and_the_clients_do_not_wait_for_a_new_route(target, jvm_of):
    runs = [jvm_of(version).start("Failover.sendAndConsume") for version in VERSIONS]
    for run in runs:
        run.meet()
    with target.group.connect() as native:
        target.group.kill(native.admin.status()[0].leader)
        for run in runs:
            run.go_on()
        reports = {run.name: json.loads(run.meet()) for run in runs}
        for name, figures in reports.items():
            with native.subscribe(name, idle=0) as messages:
                stored = {message.body.decode() for message in messages}
            assert set(map(str, figures.pop("acknowledged"))) <= stored
            print(name, figures)
    assert all(max(each["producer_pause_ms"], each["consumer_pause_ms"]) < PAUSE_MS for each in reports.values()), (
        reports
    )
