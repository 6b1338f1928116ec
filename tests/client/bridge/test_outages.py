"""Outages that end, and those that never will, in trio, asyncio and blocking."""

import pytest
from restoring import Restorable

from mqcluster import Decision
from mqcluster.client.routing import outage
from mqcluster.protocol.errors import GroupReplaced
from tests.client.bridge.styles import in_each_style

CAUSE = "broker group 'default' was restored or replaced"


@pytest.fixture
def restorable(tmp_path, monkeypatch):
    monkeypatch.setattr(outage, "CHECK_PERIOD_S", 0.02)
    with Restorable(tmp_path) as group:
        yield group


def replaced():
    return pytest.raises(GroupReplaced, match=CAUSE)


@in_each_style
async def test_every_waiting_call_fails_with_the_cause_after_a_restore(api, restorable):
    async with api.module.connect(restorable.address) as client:
        await client.admin.create_topic("t")
        with replaced():
            async with client.subscribe("t") as alone, client.subscribe("t", group="g") as shared:
                restorable.restore()
                with replaced():
                    await anext(alone)
                await anext(shared)
        with replaced():
            await client.send("t", b"")
        with replaced():
            await client.request("t", b"")
        with replaced():
            await client.admin.status()
        with replaced():
            await client.answer_checks("shop", lambda message: Decision.COMMIT)
    async with api.module.connect(restorable.address) as client:
        assert (await client.admin.topic("t")).messages == 0


@in_each_style
async def test_a_running_consumer_fails_with_the_cause_after_a_restore(api, restorable):
    async with api.module.connect(restorable.address) as client:
        await client.send("t", b"")
        with replaced():
            await client.consume("t", lambda message: restorable.restore(), group="g")


@in_each_style
async def test_an_outage_that_lasts_is_logged_and_so_is_its_end(api, restorable, caplog):
    async with api.module.connect(restorable.address) as client, client.subscribe("t", group="g") as messages:
        restorable.stop()
        await api.until(lambda: "broker group 'default' is unavailable: cannot reach" in caplog.text)
        restorable.start()
        await client.send("t", b"after")
        assert (await anext(messages)).body == b"after"
    assert "broker group 'default' is available again" in caplog.text
