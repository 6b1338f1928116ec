import shutil

import pytest
from hypothesis import settings
from support import embedded_group, lone_broker, relay_to

import mqcluster
from mqcluster.protocol.net.address import free_addresses

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_secret(tmp_path_factory, monkeypatch):
    """Keep the tests, and the processes that they start, away from the user's own secret and servers."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    for variable in ("MQCLUSTER_SERVERS", "MQCLUSTER_CREDENTIALS", "MQCLUSTER_ACCESS_DIR"):
        monkeypatch.delenv(variable, raising=False)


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
