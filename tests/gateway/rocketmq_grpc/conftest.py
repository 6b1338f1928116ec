import pytest
from support import lone_broker

from mqcluster.protocol.net.address import free_addresses
from tests.gateway.rocketmq_grpc.grpc_client import grpc_at


@pytest.fixture
def address():
    return free_addresses(1)[0]


@pytest.fixture
async def broker(tmp_path, address):
    """A group of one with a gRPC port, and a topic `t`."""
    async with lone_broker(tmp_path / "broker", rocketmq_grpc=address, rocketmq_anonymous=True) as broker:
        await broker.client.admin.create_topic("t")
        yield broker


@pytest.fixture
async def remote(broker, address):
    async with grpc_at(address) as remote:
        yield remote
