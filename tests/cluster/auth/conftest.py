import pytest
from support import lone_broker

from mqcluster.cluster.server import listener
from tests.cluster.auth.secured import Operator


@pytest.fixture
def operator(tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "REVIEW_INTERVAL_S", 0.02)
    return Operator(tmp_path / "access")


@pytest.fixture
async def broker(tmp_path, operator):
    """A group of one with TLS, which leads by now. Its own client is a peer."""
    async with lone_broker(tmp_path / "broker", credentials=operator.server) as broker:
        await broker.client.admin.topics()
        yield broker
