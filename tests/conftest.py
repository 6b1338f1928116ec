"""What every test shares: the split into quick and slow tests, ports, the secret, and the common fixtures."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from support import embedded_group, lone_broker, relay_to

import mqcluster
from mqcluster.protocol.net import address
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.clock import use_clock
from mqcluster.protocol.util.supervisor import Supervisor
from mqcluster.testing.clock import MovableClock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

E2E = Path(__file__).parent / "e2e"
collect_ignore = [E2E.name]  # unless the command names it


def pytest_configure():
    """Give each of pytest-xdist's workers its own ports, so that none takes the port of another's stopped broker."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        number = int(worker.removeprefix("gw"))
        workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        address._QUIET_PORTS = address._QUIET_PORTS[number % workers :: workers]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape the lone surrogates that some tests log, since a worker of pytest-xdist cannot send them."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


def pytest_itemcollected(item):
    """Keep each folder of e2e/ on one of pytest-xdist's workers, since its tests share servers and downloads."""
    if item.path.is_relative_to(E2E):
        folder = item.path.relative_to(E2E).parts[0]
        item.add_marker(pytest.mark.xdist_group("rocketmq" if folder.startswith("rocketmq") else folder))


def pytest_collection_modifyitems(items):
    """The outbox's tests are collected twice. Keep the cases on a database server in e2e/, and the rest outside it."""

    def is_in_its_place(item):
        if item.path.parent.name != "outbox":
            return True
        database = item.callspec.params.get("engine", "sqlite") if hasattr(item, "callspec") else "sqlite"
        return item.path.is_relative_to(E2E) == (database != "sqlite")

    items[:] = filter(is_in_its_place, items)


@pytest.fixture(autouse=True)
def private_secret(tmp_path_factory, monkeypatch):
    """Keep the tests, and the processes that they start, away from the user's own secret and servers."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    for variable in ("MQCLUSTER_SERVERS", "MQCLUSTER_CREDENTIALS", "MQCLUSTER_ACCESS_DIR"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True)
def no_hidden_bugs(request):
    """A server outlives a bug, but the test must not pass over it. One that plants bugs is marked `plants_bugs`."""
    failures, log = [], Supervisor._log

    def note_and_log(supervisor, what, failure):
        failures.append(failure)
        log(supervisor, what, failure)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Supervisor, "_log", note_and_log)
        yield
    if failures and not request.node.get_closest_marker("plants_bugs"):
        raise failures[0]


@pytest.fixture
def clock():
    """The clock of trio and of every broker and client in this process. A test that names it can jump over a wait."""
    clock = MovableClock()
    with use_clock(clock):
        yield clock


@pytest.fixture
async def broker(tmp_path):
    """An embedded group of one."""
    async with lone_broker(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
async def client(broker):
    """A client of `broker`, which leads by now."""
    await broker.client.admin.topics()
    return broker.client


@pytest.fixture
async def group(tmp_path):
    """An embedded group of three."""
    async with embedded_group(tmp_path / "group") as group:
        yield group


@pytest.fixture
async def relayed(tmp_path):
    """A client of a group of one, and the `Relay` that all their traffic passes through."""
    (listen,) = free_addresses(1)
    async with (
        relay_to(listen) as relay,
        mqcluster.embed(tmp_path / "relayed", listen=listen, advertise=relay.address) as broker,
    ):
        await broker.client.admin.topics()
        yield broker.client, relay
    shutil.rmtree(tmp_path / "relayed")
