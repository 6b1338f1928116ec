import pytest
from support import until

from mqcluster.scheduler.state.commands import Expire
from mqcluster.testing.hooks import stop_expiry
from tests.cluster.retention.cutting import service_of


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    """So that even a few messages lie in several files and in memory."""
    monkeypatch.setattr("mqcluster.cluster.lookup.indexer.TABLE_ENTRIES", 4)
    monkeypatch.setattr("mqcluster.cluster.lookup.indexer._PERIOD_S", 0.02)


@pytest.fixture
async def forget(monkeypatch, broker, client):
    """Gives a way to have the state forget the decisions and cancels so far, as it does after an hour."""
    monkeypatch.setattr("mqcluster.scheduler.state.transactions.DECISION_MEMORY_MS", 1)
    monkeypatch.setattr("mqcluster.scheduler.state.delays.CANCEL_MEMORY_MS", 1)
    service = service_of(broker)
    stop_expiry(service)

    async def sweep():
        await service.node.execute(Expire())
        return not any(service.node.store.table(table, object).first() for table in (b"h", b"c"))

    return lambda: until(sweep)
