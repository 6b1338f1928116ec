"""The gateway logs the attributes that RocketMQ's format cannot hold."""

import math

import pytest

from mqcluster.gateway.rocketmq import left_out


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(left_out.LEFT_OUT, "quiet_until", -math.inf)
    monkeypatch.setattr(left_out.LEFT_OUT, "unlogged", 0)
    monkeypatch.setattr(left_out, "_QUIET_S", 3600)


def warnings_in(caplog):
    return [message for message in caplog.messages if "left out" in message]


@pytest.mark.parametrize("value", ["x" * 32_750, ""], ids=["too long", "empty"])
async def test_an_attribute_that_is_left_out_is_logged_with_the_messages_id(client, remote, caplog, value):
    await client.send("t", b"", tag="paid", properties={"fits": "yes"})
    receipt = await client.send("t", b"", properties={"odd\n": value, "fits": "yes"})
    assert [record.properties["fits"] for record in await remote.take("g", "t")] == ["yes", "yes"]
    (warning,) = warnings_in(caplog)
    assert receipt.id in warning
    assert "'odd\\n'" in warning
    assert "fits" not in warning


async def test_the_rate_is_bounded_and_the_rest_are_counted(client, remote, caplog):
    for _ in range(5):
        await client.send("t", b"", properties={"empty": ""})
    assert len(await remote.take("g", "t")) == 5
    assert len(warnings_in(caplog)) == 1
    left_out.LEFT_OUT.quiet_until = -math.inf
    await client.send("t", b"", properties={"empty": ""})
    await remote.take("g", "t", 5)
    assert "happened 4 more times" in warnings_in(caplog)[1]
