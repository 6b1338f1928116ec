import shutil

import pytest

from tests.cluster.nameserver.clusters import empty_cluster, until_led


@pytest.fixture
async def nothing(tmp_path):
    """A cluster in which nothing runs yet."""
    async with empty_cluster(tmp_path) as cluster:
        yield cluster
    shutil.rmtree(tmp_path)


@pytest.fixture
async def cluster(nothing):
    """Two name servers, and the groups `a` and `b`."""
    await nothing.start("ns1", "ns2", "a", "b", transaction_timeout=0.05)
    return nothing


@pytest.fixture
async def wide(cluster):
    """A client of `cluster`, through its name servers."""
    async with cluster.connect() as client:
        await until_led(client, "a", "b")
        yield client
