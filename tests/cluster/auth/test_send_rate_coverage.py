"""Every way in which a user can have bytes stored counts against its send rate."""

import ast
import tomllib
from pathlib import Path

import pytest
import trio
from support import lone_broker, until

from mqcluster.cluster import handlers
from mqcluster.gateway.rocketmq.codes import ResponseCode
from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.requests.catalog import REQUESTS
from tests.gateway.rocketmq.remoting import address_of, remote_at

# The requests that take a blob and do not wait for the send rate, and why.
EXEMPT = {
    "AddSchedule": "an admin call of 8 KiB at most. What the schedule will send is checked against the rate instead",
}


@pytest.fixture
async def broker(tmp_path, operator):
    operator.add("shop", "--admin '*' --send-rate 1KiB")
    async with lone_broker(tmp_path / "broker", credentials=operator.server, rocketmq="127.0.0.1:0") as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


def requests_whose_blob_is_read():
    """Yield the type of the argument `request` of each of the servers' functions that reads an exchange's blob."""
    for path in Path(handlers.__file__).parent.parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if path.name == "admission.py" or "exchange" not in source:
            continue
        for function in ast.walk(ast.parse(source)):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) and any(map(is_blob, ast.walk(function))):
                types = {argument.arg: argument.annotation for argument in function.args.args}
                assert "request" in types, f"{path.name}: {function.name} reads a blob. Read it in the handler."
                yield ast.unparse(types["request"]).rpartition(".")[2]


def is_blob(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node).endswith(("exchange.blob", ".take_blob"))


def test_each_request_with_a_blob_counts_as_a_send_or_is_exempt():
    counted = {declaration.__name__ for declaration in REQUESTS.values() if declaration.traffic is Traffic.SEND}
    assert set(requests_whose_blob_is_read()) == counted | set(EXEMPT)
    assert not counted & set(EXEMPT)


async def test_a_send_to_a_retry_topic_waits_for_the_rate(broker, operator):
    keys = ("shop", tomllib.loads(operator.file_of("shop").read_text())["secret"])
    meter = broker._broker.usage.by_user["shop"].meters[Traffic.SEND]

    async def send(body):
        assert (await remote.send("%RETRY%g", body, {"RETRY_TOPIC": "t"})).code == ResponseCode.SUCCESS

    async with remote_at(address_of(broker), keys) as remote, trio.open_nursery() as nursery:
        await remote.join("me", "g", "t")
        await send(bytes(500_000))
        assert meter.total_bytes > 500_000
        nursery.start_soon(send, b"waits")
        await until(lambda: meter.waiting)
        operator.run("user quota shop --send-rate unlimited")
