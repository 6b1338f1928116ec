import pytest
from support import embedded_group, lone_broker, until_all_follow

from mqcluster.cluster.handlers import rocketmq_members
from tests.gateway.rocketmq.remoting import address_of, remote_at

OPTIONS = {"rocketmq": "127.0.0.1:0", "rocketmq_anonymous": True, "delay_levels": "10ms"}


@pytest.fixture(autouse=True)
def no_wait_for_members(monkeypatch):
    monkeypatch.setattr(rocketmq_members, "_REJOIN_S", 0.0)


@pytest.fixture
async def broker(tmp_path):
    """A group of one with a gateway, and a topic `t` of one queue."""
    async with lone_broker(tmp_path / "broker", max_body_bytes=2**20, **OPTIONS) as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


@pytest.fixture
async def remote(broker):
    async with remote_at(address_of(broker)) as remote:
        yield remote


@pytest.fixture
async def group(tmp_path):
    async with embedded_group(tmp_path / "group", **OPTIONS) as group:
        client = next(iter(group.brokers.values())).client
        await client.admin.create_topic("t", 1)
        await until_all_follow(client)
        yield group
