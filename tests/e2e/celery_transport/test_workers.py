"""Real Celery workers, on each pool."""

import runpy
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest
from celery.utils.nodenames import worker_direct
from kombu import pools
from support import PATIENCE_S

from mqcluster import blocking
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

HERE = Path(__file__).parent
NAME = "one@test"


def wait_until(condition):
    give_up_at = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < give_up_at
        time.sleep(0.05)
    return result


def first_event(app, kind, cause):
    events = []
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={kind: events.append})
        with receiver.consumer_context(wakeup=False) as (reading, _, _):
            cause()
            while not events:
                reading.drain_events(timeout=PATIENCE_S)
    return events[0]


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_worker_runs_routes_retries_and_obeys(mqcluster_broker, celery_worker_process, pool):
    app = runpy.run_path(HERE / "sample_tasks.py")["make_app"]()

    def run(task, *arguments, **options):
        return app.send_task(task, arguments, **options).get(timeout=PATIENCE_S)

    with app, celery_worker_process("sample_tasks", "--pool", pool, "-c", "2", "-n", NAME, "--task-events"):
        assert run("add", 2, 3) == 5
        assert run("add", 2, 4, exchange="news", routing_key="feed.sport.today") == 6
        assert run("add", 2, 5, queue="everyone") == 7
        assert run("add", 2, 6, queue=worker_direct(NAME)) == 8
        assert run("fail_twice") == 2
        if pool == "prefork":
            assert run("die_once") == "survived"

        assert app.control.ping([NAME], timeout=PATIENCE_S) == [{NAME: {"ok": "pong"}}]
        app.control.add_consumer("added@later", destination=[NAME], reply=True, timeout=PATIENCE_S)
        assert run("add", 2, 7, queue="added@later") == 9
        assert first_event(app, "task-succeeded", lambda: run("add", 20, 22))["hostname"] == NAME

        refused = app.send_task("refuse")
        (letter,) = wait_until(lambda: mqcluster_broker.client.admin.dead_letters("celery.celery"))
        assert (letter.message.tag, letter.message.keys) == ("refuse", [refused.id])
    assert mqcluster_broker.client.admin.group("celery.celery").lag == 0


def test_the_example_shop_does_everything_once_through_a_killed_leader_and_a_restart(
    tmp_path, monkeypatch, celery_worker_process
):
    def events():
        with closing(sqlite3.connect(tmp_path / "shop.db")) as database, suppress(sqlite3.OperationalError):
            return Counter(database.execute("SELECT * FROM events"))
        return Counter()

    orders = [f"o-{number}" for number in range(100)]
    with LocalGroup(tmp_path / "brokers", free_addresses(3)) as group, blocking.connect(group.servers) as client:
        monkeypatch.setenv("MQCLUSTER_SERVERS", group.servers)
        monkeypatch.setenv("REVIEW_AFTER_S", "2")
        shop = runpy.run_path(HERE.parents[2] / "examples" / "celery_shop.py")
        with shop["app"], celery_worker_process("celery_shop", "-c", "2"):
            shop["place_order"](orders[0])
            wait_until(events)
            wait_until(lambda: [member.lag for member in client.admin.status()[0].members] == [0, 0, 0])
            for order in orders[1:]:
                shop["place_order"](order)
                if order == "o-50":
                    group.kill(client.admin.status()[0].leader)
        with celery_worker_process("celery_shop", "-c", "2"):
            wait_until(lambda: len(events()) == 2 * len(orders))
        assert client.admin.group("celery.celery").lag == 0
        pools.reset()
    assert events() == {(order, event): 1 for order in orders for event in ("charged", "asked for a review")}
