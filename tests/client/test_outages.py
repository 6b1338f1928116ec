"""Waits for a leader who will never come, and outages that only look like that."""

import shutil

import pytest
import trio
from support import embedded_group, find_leader, lone_broker, take, until

import mqcluster
from mqcluster.client.routing import outage
from mqcluster.cluster.nameserver import registry
from mqcluster.protocol.errors import GroupReplaced
from mqcluster.protocol.net.address import free_addresses
from tests.cluster.auth.secured import Operator


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(outage, "CHECK_PERIOD_S", 0.02)
    monkeypatch.setattr(registry, "EXPIRY_S", 1.5)


async def test_a_reader_whose_user_is_removed_fails(tmp_path):
    operator = Operator(tmp_path / "access")
    operator.add("reader", "--admin '*'")
    async with (
        lone_broker(tmp_path / "broker", credentials=operator.server) as broker,
        operator.connect(broker, "reader") as client,
        client.subscribe("t") as messages,
    ):
        shutil.copy(operator.file_of("reader"), tmp_path / "kept")
        await trio.to_thread.run_sync(operator.run, "user remove reader --yes")
        shutil.copy(tmp_path / "kept", operator.file_of("reader"))
        with pytest.raises(mqcluster.AccessDenied, match="no longer lets this client in"):
            await take(messages, 1)


async def test_a_reader_fails_when_the_name_servers_list_another_group_in_place_of_its_own(tmp_path):
    async with mqcluster.embed_name_server(listen="127.0.0.1:0") as name_server:
        namesrv = [name_server]
        async with (
            embedded_group(tmp_path / "old", 1, namesrv=namesrv) as old,
            mqcluster.connect(namesrv) as client,
            client.subscribe("t") as messages,
        ):
            await old.stop(*old.addresses)
            async with lone_broker(tmp_path / "new", namesrv=namesrv), mqcluster.connect(namesrv) as new_client:
                with pytest.raises(GroupReplaced, match="the name servers list another group"):
                    await take(messages, 1)
                assert client._cluster.outdated
                await new_client.send("t", b"")  # though it first heard of the old group


async def test_a_reader_fails_when_a_group_of_another_name_takes_its_address(tmp_path):
    async with (
        embedded_group(tmp_path / "old", 1) as old,
        mqcluster.connect(old.addresses) as client,
        client.subscribe("t") as messages,
    ):
        await old.stop(*old.addresses)
        async with mqcluster.embed(tmp_path / "new", listen=old.addresses[0], broker_group="other"):
            with pytest.raises(GroupReplaced, match="another broker group, 'other'"):
                await take(messages, 1)


async def test_an_address_may_pass_to_another_group_of_the_cluster(tmp_path):
    (address,) = free_addresses(1)
    async with mqcluster.embed_name_server(listen="127.0.0.1:0") as name_server:
        namesrv = [name_server]
        async with mqcluster.connect(namesrv) as client:
            for name in ("retired", "new"):
                async with mqcluster.embed(tmp_path / name, listen=address, broker_group=name, namesrv=namesrv):
                    await until(lambda: client._cluster.group(name).leader)  # noqa: B023
                    await until(lambda: len(client._cluster.current_groups()) == 1)
                    assert (await client.send(name, b"")).broker_group == name


async def test_one_stray_broker_does_not_end_the_readers_of_a_group_that_works(group, tmp_path, monkeypatch):
    monkeypatch.setattr(outage, "CHECK_PERIOD_S", 0.5)
    async with mqcluster.connect(group.addresses) as client, client.subscribe("t") as messages:
        leader = await find_leader(client)
        stray, successor = sorted(set(group.addresses) - {leader})
        await group.stop(stray)
        async with mqcluster.embed(tmp_path / "stray", listen=stray):
            await until(lambda: isinstance(client._cluster.links[stray].problem, GroupReplaced))
            await client.admin.transfer(successor)
            await client.send("t", b"after")
            assert (await take(messages, 1))[0].body == b"after"
