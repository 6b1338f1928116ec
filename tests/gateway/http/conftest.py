import http.client
import json
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE_S, lone_broker


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Site:
    """A broker's HTTP port, as the holder of one link sees it."""

    def __init__(self, link, authorities=None):
        self.link, self.url, self._authorities = link, urlsplit(link), authorities
        self.token = self.url.fragment.removeprefix("login=")

    def request(self, path, method="GET", **headers):
        if self._authorities:
            context = ssl.create_default_context(cafile=self._authorities)
            connection = http.client.HTTPSConnection(self.url.netloc, timeout=PATIENCE_S, context=context)
        else:
            connection = http.client.HTTPConnection(self.url.netloc, timeout=PATIENCE_S)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    async def fetch(self, path, method="GET", **headers):
        return await trio.to_thread.run_sync(lambda: self.request(path, method, **headers))

    async def api(self, call, method="GET", **headers):
        return await self.fetch(f"/api/{call}", method, **{"Authorization": f"Bearer {self.token}"} | headers)

    async def metrics(self):
        """Return each sample's value under its short name and its labels' values, less the broker group."""
        families = text_string_to_metric_families((await self.fetch("/metrics")).text)
        samples = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = [value for name, value in sorted(sample.labels.items()) if name != "broker_group"]
            key = " ".join([sample.name.removeprefix("mqcluster_"), *labels])
            assert key not in samples
            samples[key] = sample.value
        return samples


@pytest.fixture
def visit():
    return Site


@pytest.fixture
async def broker(tmp_path):
    async with lone_broker(tmp_path / "broker", http="127.0.0.1:0") as broker:
        await broker.client.admin.topics()
        yield broker


@pytest.fixture
async def site(broker):
    return Site((await broker.client.admin.dashboard_links())[broker.address])
