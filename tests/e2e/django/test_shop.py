"""The example shop, started with the commands of its page."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from outbox.helpers import count_rows, execute, only_on, wait_until
from support import PATIENCE_S

from mqcluster import blocking
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.outbox import Outbox
from mqcluster.protocol.net.address import free_addresses

ROOT = Path(__file__).parents[3]
COMMANDS = re.search(r"```sh\n(.*?)```", (ROOT / "docs/reference/django.md").read_text(), re.DOTALL)[1].splitlines()
DROP_CONNECTIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = '{}'
"""


class Shop:
    """A copy of the example, and the processes that run it."""

    def __init__(self, stack, folder, url):
        (self.address,) = free_addresses(1)
        self.folder = folder
        self.processes = {}  # by the name of the management command
        self._stack = stack
        self._database = {}
        if url.get_backend_name() == "postgresql":
            self._database = {"PGDATABASE": url.database, "PGHOST": url.query["host"], "PGUSER": url.username}
        shutil.copytree(
            ROOT / "examples/django_shop", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.db")
        )

    def type(self, command):
        _, *arguments = shlex.split(command.removesuffix("&").replace("127.0.0.1:8000", self.address))
        name = arguments[1]
        env = os.environ | self._database | {"PGAPPNAME": name}
        process = self._stack.enter_context(subprocess.Popen([sys.executable, *arguments], cwd=self.folder, env=env))
        self._stack.callback(process.kill)
        self.processes[name] = process
        assert command.endswith("&") or process.wait() == 0

    def stop(self, name):
        self.processes[name].terminate()
        assert self.processes[name].wait(PATIENCE_S) == 0

    def call(self, path, data=None):
        with build_opener(ProxyHandler({})).open(f"http://{self.address}/{path}", data, PATIENCE_S) as response:
            return json.load(response)

    def invoices(self):
        """Return None while it does not listen yet."""
        with suppress(OSError):
            return self.call("invoices")["invoices"]


@pytest.fixture
def shop(engine, tmp_path):
    with ExitStack() as stack:
        yield Shop(stack, tmp_path, engine.url)


@pytest.fixture
def brokers(tmp_path, monkeypatch):
    with LocalGroup(tmp_path / "brokers", free_addresses(3)) as group:
        monkeypatch.setenv("MQCLUSTER_SERVERS", group.servers)
        yield group
        group.kill(*group.processes)
    shutil.rmtree(group.root)


def is_done(client, group):
    feeds = [feed for each in client.admin.groups() if each.name == group for feed in each.feeds]
    return feeds and not any(feed.lag or feed.retrying for feed in feeds)


@only_on("sqlite", "postgresql")
def test_each_order_is_billed_once_through_a_killed_leader_a_killed_relay_and_a_replay(brokers, shop, engine):
    for command in COMMANDS:
        shop.type(command)
    wait_until(lambda: shop.invoices() == [])
    orders = [f"o-{number:03}" for number in range(120)]
    with blocking.connect() as client:
        for number, order in enumerate(orders):
            shop.call(f"orders/{order}", b"")
            if number == 10:
                wait_until(shop.invoices)
                leader = client.admin.status()[0].leader
            elif number == 40:
                brokers.kill(leader)
            elif number == 80:
                shop.processes["mqcluster_relay"].kill()
                shop.type(COMMANDS[2])
        wait_until(lambda: count_rows(engine, Outbox().table) == 0 and is_done(client, "billing"))
        assert shop.invoices() == orders

        client.admin.reset_group("billing", "orders", "earliest")
        wait_until(lambda: is_done(client, "billing"))
        assert shop.invoices() == orders and not client.admin.dead_letters("billing")
    shop.stop("mqcluster_relay")
    shop.stop("mqcluster_worker")


HANDLERS = """
from shop.models import Order

def record(message):
    Order.objects.create(number=f"{message.body.decode()} {message.attempt}")

async def record_async(message):
    await Order.objects.acreate(number=f"{message.body.decode()} {message.attempt}")
"""


@only_on("postgresql")
@pytest.mark.parametrize("handler", ["record", "record_async"])
def test_a_dropped_connection_costs_the_worker_one_attempt(handler, mqcluster_broker, shop, engine):
    def recorded():
        with engine.connect() as connection:
            return set(connection.exec_driver_sql("SELECT number FROM shop_order").scalars())

    client = mqcluster_broker.client
    (shop.folder / "handlers.py").write_text(HANDLERS)
    shop.type("python manage.py migrate")
    shop.type(f"python manage.py mqcluster_worker handlers:{handler} --topic t --settings shop.settings --group g &")
    client.send("t", "before")
    wait_until(recorded)
    execute(engine, DROP_CONNECTIONS.format("mqcluster_worker"))
    with mqcluster_broker.skipping_delays():
        client.send("t", "broken", shard_key="k")
        client.send("t", "after", shard_key="k")
        wait_until(lambda: len(recorded()) == 3)
    assert recorded() == {"before 1", "broken 2", "after 1"}
    shop.stop("mqcluster_worker")
