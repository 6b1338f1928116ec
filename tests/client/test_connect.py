"""Opening and closing a client, and the package's public names."""

import subprocess
import sys

import pytest
import trio
from support import PATIENCE_S, find_leader, serving, until, until_all_follow

import mqcluster
from mqcluster.protocol.net.address import free_addresses


async def test_servers_come_from_the_argument_or_the_environment_and_one_that_answers_is_enough(broker, monkeypatch):
    (silent,) = free_addresses(1)
    monkeypatch.setenv("MQCLUSTER_SERVERS", f"{silent}, {broker.address}")
    for servers in (None, [silent, broker.address], broker.address.replace("127.0.0.1", "localhost")):
        async with mqcluster.connect(servers) as client:
            assert await client.admin.topics() == []
    with pytest.raises(mqcluster.InvalidRequest, match="no servers"):
        mqcluster.connect(" ")


async def test_an_address_without_a_broker_is_named():
    (address,) = free_addresses(1)
    with pytest.raises(mqcluster.Unavailable, match=rf"cannot reach {address} .*mqcluster dev"):
        async with mqcluster.connect(address, timeout=0.1):
            pass


async def test_another_kind_of_server_is_refused_at_once():
    async def answer(stream):
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await trio.sleep_forever()

    async with serving(answer) as address:
        with pytest.raises(mqcluster.ProtocolError, match="does not speak mqcluster's protocol"):
            async with mqcluster.connect(address):
                pass


@pytest.mark.parametrize(
    "error", [KeyError("mine"), OSError("mine"), KeyboardInterrupt(), ExceptionGroup("", [KeyError()])]
)
async def test_an_exception_from_the_blocks_comes_out_as_it_is(tmp_path, error):
    with pytest.raises(type(error)) as raised:
        async with (
            mqcluster.embed(tmp_path / "data", listen="127.0.0.1:0") as broker,
            mqcluster.connect(broker.address) as client,
            client.producer(),
            client.subscribe("t"),
        ):
            raise error
    assert raised.value.args == error.args


async def test_a_closed_client_refuses_every_call(broker):
    async with mqcluster.connect(broker.address) as client:
        await client.send("t", b"")
    with pytest.raises(mqcluster.Refused, match="client is closed"):
        await client.send("t", b"")
    with pytest.raises(mqcluster.Refused, match="client is closed"):
        await client.admin.topics()
    with pytest.raises(mqcluster.Refused, match="client is closed"):
        async with client.producer() as producer:
            await producer.put("t", b"")


async def test_closing_the_client_answers_a_send_that_another_task_waits_on(relayed, nursery):
    _, relay = relayed
    answered = trio.Event()

    async def send():
        with pytest.raises(mqcluster.UnknownOutcome, match="client was closed"):
            await client.send("t", b"")
        answered.set()

    async with mqcluster.connect(relay.address) as client:
        await client.send("t", b"")
        relay.lose_replies = True
        nursery.start_soon(send)
        await until(lambda: relay.lost_bytes)
    await until(answered.is_set)


def test_every_public_name_loads_and_every_error_derives_from_error():
    values = [getattr(mqcluster, name) for name in mqcluster.__all__]
    errors = [value for value in values if isinstance(value, type) and issubclass(value, BaseException)]
    assert mqcluster.UnknownOutcome in errors and all(issubclass(error, mqcluster.Error) for error in errors)


def test_the_clients_names_do_not_import_the_broker():
    program = """
import sys, mqcluster
assert "trio" not in sys.modules
for name in set(mqcluster.__all__) - {"embed", "embed_name_server", "EmbeddedBroker"}:
    getattr(mqcluster, name)
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in modules if name.startswith("mqcluster.")} == {"client", "protocol"}
    assert not {"pysyncobj", "sqlite3"} & {*modules}


def test_the_server_commands_do_not_import_the_client():
    program = "import sys, mqcluster.cli.commands.join, mqcluster.cli.commands.namesrv; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "mqcluster.cluster.broker" in modules and "mqcluster.client" not in modules


async def test_a_broker_that_has_come_back_is_dialled_at_once_when_the_lead_moves(group, monkeypatch):
    for name in ("_FIRST_RETRY_S", "_LONGEST_RETRY_S"):
        monkeypatch.setattr(f"mqcluster.client.routing.cluster.{name}", 10 * PATIENCE_S)
    async with mqcluster.connect(group.addresses, timeout=PATIENCE_S) as client:
        leader = await find_leader(client)
        await group.stop(follower := next(address for address in group.addresses if address != leader))
        await group.start(follower)
        await until_all_follow(client)
        await client.admin.transfer(follower)
        assert await find_leader(client) == follower
