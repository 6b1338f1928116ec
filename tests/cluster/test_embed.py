"""Starting a broker inside a program."""

import socket

import pytest
from support import lone_broker, read_bodies

import mqcluster
from mqcluster.protocol.net.address import free_addresses


async def test_two_groups_in_one_process_keep_apart(tmp_path, broker):
    async with lone_broker(tmp_path / "other", broker_group="other") as other:
        timer = await broker.client.send("t", b"timer", delay=60)
        receipt = await other.client.send("t", b"b")
        assert (timer.broker_group, receipt.broker_group) == ("default", "other")
        assert (await read_bodies(broker.client, "t"), await read_bodies(other.client, "t")) == ([], [b"b"])
        with pytest.raises(mqcluster.NotFound, match="another broker group"):
            await other.client.cancel(timer.id)


async def test_a_broker_goes_on_from_its_data_however_its_block_ended(tmp_path):
    (address,) = free_addresses(1)
    with pytest.raises(KeyError):
        async with mqcluster.embed(tmp_path / "data", listen=address) as broker:
            await broker.client.send("t", b"a", queue=0)
            raise KeyError
    for body in (b"b", b"c"):
        async with mqcluster.embed(tmp_path / "data", listen=address) as broker:
            await broker.client.send("t", body, queue=0)
            bodies = await read_bodies(broker.client, "t")
    assert bodies == [b"a", b"b", b"c"]


async def test_a_taken_port_or_data_directory_is_refused_and_its_owner_goes_on(tmp_path, broker, client):
    with pytest.raises(mqcluster.BrokerFailed, match="port is already in use"):
        async with mqcluster.embed(tmp_path / "other", listen=broker.address):
            pass
    with pytest.raises(mqcluster.BrokerFailed, match="--data-dir"):
        async with mqcluster.embed(tmp_path / "broker", listen="127.0.0.1:0"):
            pass
    assert (await client.send("t", b"")).offset == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"listen": "0.0.0.0:1"}, "not a loopback address"),
        ({"listen": "[::]:1"}, "not a loopback address"),
        ({"advertise": "192.0.2.1:1"}, "not a loopback address"),
        ({"peers": ["broker.test:1"]}, "not a loopback address"),
        ({"peers": [f"127.0.0.1:{port}" for port in range(1, 8)]}, "at most 7 brokers"),
        ({"broker_group": "a b"}, "not a valid broker group name"),
        ({"election_timeout": 0.1}, "election timeout cannot be 0.1 s. Give 200ms to 5s"),
        ({"dedup_window": -1}, "dedup_window is negative"),
    ],
)
async def test_bad_settings_are_refused_before_anything_is_opened(tmp_path, monkeypatch, options, complaint):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    with pytest.raises(mqcluster.InvalidRequest, match=complaint):
        async with mqcluster.embed(tmp_path / "data", **{"listen": "127.0.0.1:0", **options}):
            pass
    assert not (tmp_path / "data").exists()
