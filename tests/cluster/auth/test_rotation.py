"""Changing the files under running servers and clients."""

import json
import logging
import shutil
from functools import partial

import pytest
import trio
from support import embedded_group, read_bodies, until, until_all_follow

import mqcluster
from mqcluster.cluster.auth.access_folder import AccessFolder
from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.recovery.recover import Plan, refuse_if_group_lives
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.errors import AccessDenied, Conflict, ConnectionLost
from mqcluster.protocol.requests.brokers import ShowStatus
from mqcluster.protocol.util.tasks import background
from tests.cluster.auth.secured import session


async def gets_in(broker, credentials):
    try:
        async with session(broker, credentials):
            return True
    except AccessDenied:
        return False


async def test_everything_is_rotated_under_load_and_no_send_fails(operator, tmp_path):
    path, sent = operator.add("shop", "--produce t --consume t"), []

    async def keep_sending(client):
        while True:
            await client.send("t", body := b"%d" % len(sent), queue=0)
            sent.append(body)

    async with (
        embedded_group(tmp_path / "group", credentials=operator.server) as group,
        mqcluster.connect(group.addresses, credentials=path) as client,
    ):
        async with background() as nursery:
            nursery.start_soon(keep_sending, client)
            for command in (
                "access renew",
                *(f"access {step} {what}" for what in ("authority", "peer-secret") for step in ("rotate", "retire")),
                "user rotate shop",
                "user retire shop",
            ):
                operator.run(command)
                await trio.sleep(0.1)
                await until(partial(lambda wanted: len(sent) > wanted, len(sent) + 5))
        await group.restart()
        await until_all_follow(client)
        assert await read_bodies(client, "t") in (sent, [*sent, b"%d" % len(sent)])


@pytest.mark.parametrize("what", ["authority", "peer-secret"])
async def test_each_step_of_a_rotation_works_with_the_one_before(broker, operator, tmp_path, what):
    """So the folder can be copied to one server after another."""
    old = shutil.copytree(operator.server, tmp_path / "old")
    operator.run(f"access rotate {what}")
    both = shutil.copytree(operator.server, tmp_path / "both")
    assert "not over" in operator.run(f"access rotate {what}", status=1)
    assert json.loads(operator.run("access show --json"))["rotating"] == [what]
    operator.run("access renew --add-hosts new.test")
    assert await gets_in(broker, old)
    operator.run(f"access retire {what}")
    assert await gets_in(broker, both) and not await gets_in(broker, old)
    for server, caller in ((old, both), (both, operator.server)):
        async with mqcluster.embed(tmp_path / f"data-{server.name}", listen="127.0.0.1:0", credentials=server) as other:
            assert await gets_in(other, caller)
    assert json.loads(operator.run("access show --json"))["hosts"][-1] == "new.test"


@pytest.mark.parametrize("commands", [["user remove u --yes"], ["user rotate u", "user retire u"]])
async def test_a_removed_user_or_secret_is_cut_off(broker, operator, tmp_path, commands):
    handed_over = shutil.copy(operator.add("u", "--consume t"), tmp_path / "u.toml")
    async with session(broker, handed_over) as connection, session(broker, operator.file_of("admin")) as bystander:
        for command in commands:
            assert await gets_in(broker, handed_over)
            await trio.to_thread.run_sync(operator.run, command)
        with pytest.raises(ConnectionLost):
            await connection.receive()
        await bystander.ask(ShowStatus())
    assert not await gets_in(broker, handed_over)


@pytest.mark.parametrize("name", ["users.toml", "certificate.pem", "peer-secrets", "authorities.pem"])
async def test_a_bad_edit_keeps_the_last_good_version_and_no_secret_is_logged(broker, operator, caplog, name):
    caplog.set_level(logging.DEBUG)
    folder, access = AccessFolder(operator.path), broker._broker.access
    secrets = [folder.user("admin").secrets[0].decode(), folder.peer_secrets.read_text().strip()]
    (operator.server / name).write_text(f"[admin]\nsecrets = {secrets[0]} x")
    await until(lambda: "last good version" in caplog.text)
    assert await gets_in(broker, operator.file_of("admin")) and await gets_in(broker, access.credentials)
    assert caplog.text.count("last good version") == 1
    with pytest.raises(AccessDenied, match=name) as refusal:
        Access(operator.server)
    shown = [access.user("admin"), access.credentials, load_credentials(operator.file_of("admin")).current(), refusal]
    assert not any(secret in caplog.text + repr(shown) + str(refusal.value) for secret in secrets)


async def test_recovery_stops_at_a_running_broker_that_it_has_no_credentials_for(broker):
    plan = Plan(*[None] * len(Plan._fields))._replace(others=(broker.address,))
    with pytest.raises(Conflict, match=r"cannot tell.*--credentials"):
        await refuse_if_group_lives(plan)
