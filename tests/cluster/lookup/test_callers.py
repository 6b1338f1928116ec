"""Look-up through the command line and each API, over several broker groups, and with rights."""

import json
import sys

import pytest
import trio
from support import lone_broker

import mqcluster
from mqcluster.client.json_forms import message_json
from mqcluster.protocol.batch import NO_COLUMNS, pack_payload
from mqcluster.protocol.requests.rocketmq import SendBack, SetOffsets
from tests.client.bridge.styles import in_each_style
from tests.cluster.auth.secured import Operator, session
from tests.cluster.lookup.asking import fail_next, ids
from tests.cluster.nameserver.clusters import empty_cluster, until_led


@pytest.fixture
def run(broker, capfd):
    """Runs a `message` command, and gives its stdout and stderr."""

    async def run(*arguments, status=0):
        command = [sys.executable, "-m", "mqcluster", "message", *arguments, "--servers", broker.address]
        assert (await trio.run_process(command, check=False)).returncode == status
        return capfd.readouterr()

    return run


async def test_json_has_the_fields_of_consume_and_the_story(run, client):
    await client.admin.update_group("billing", max_retries=0)
    receipt = await client.send("orders", b"\xff", keys=["k"], tag="paid")
    await fail_next(client, "declined")
    await client.send("orders", b"later", keys=["k"], delay=3600)
    dead, scheduled = map(json.loads, (await run("find", "orders", "--key", "k", "--json")).out.splitlines())
    assert json.loads((await run("show", receipt.id, "--json")).out) == dead
    async with client.subscribe("orders") as messages:
        assert message_json(await anext(messages)).items() <= dead.items()
    assert [(g["group"], g["state"], g["error"]) for g in dead["groups"]] == [("billing", "dead", "declined")]
    assert (dead["state"], scheduled["state"], scheduled["body"]) == ("stored", "scheduled", "later")


async def test_the_readable_story_keeps_text_harmless_and_says_what_it_leaves_out(run, client):
    await client.admin.update_group("billing", max_retries=0)
    receipts = await client.send_batch("orders", [b"\x1b[2J\n" + bytes(999)] * 101, keys=["k"], tag="\x1b]0;x\x07")
    await fail_next(client, "bad\nMessage forged")
    out, err = await run("find", "orders", "--key", "k")
    assert [line for line in out.splitlines() if line.startswith("Message")] == [
        f"Message {receipt.id}: stored" for receipt in receipts[:100]
    ]
    assert "\x1b" not in out and "\0" not in out and "--json has it all" in out
    assert "billing  dead          1  bad\\nMessage forged" in out
    assert "after 100 messages" in err and "--limit" in err
    assert (await run("find", "orders", "--key", "k", "--json")).out.count("\n") == 101
    out, err = await run("find", "orders", "--key", "none")
    assert not out and "No message" in err
    assert "no topic" in (await run("find", "none", "--key", "k", status=1)).err


@in_each_style
async def test_each_api_has_the_calls(api, mqcluster_broker):
    async with api.module.connect() as client:
        receipt = await client.send("orders", b"body", keys=["k"])
        (story,) = await client.admin.find_messages("orders", "k", limit=5)
        assert (story.message.body, story.state) == (b"body", "stored")
        assert (await client.admin.show_message(receipt.id)).message.keys == ["k"]


async def test_broker_groups_are_merged_by_time_and_one_that_is_down_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.handlers.lookups.PAGE_MESSAGES", 2)
    async with empty_cluster(tmp_path) as cluster:
        await cluster.start("ns1", "ns2", "a", "b")
        async with cluster.connect() as client:
            await until_led(client, "a", "b")
            await client.admin.create_topic("orders", 1)
            sent = []
            for name in "baaabbab":
                sent.append((await client.send("orders", b"", keys=["k"], broker_group=name)).id)
                await trio.sleep(0.01)
            assert await ids(client, "k") == sent
            assert await ids(client, "k", limit=3) == sent[:3]
            assert (await client.admin.show_message(sent[0])).message.broker_group == "b"
        async with cluster.connect(timeout=1) as client:
            await until_led(client, "a", "b")
            await cluster.stop("b")
            with pytest.raises(mqcluster.Unavailable):
                await ids(client, "k")


async def test_both_calls_need_the_consume_right_on_the_topic(tmp_path):
    operator = Operator(tmp_path / "access")
    operator.add("reader", "--consume orders --produce private")
    async with (
        lone_broker(tmp_path / "broker", credentials=operator.server) as broker,
        operator.connect(broker, "reader") as reader,
    ):
        own, private = [await broker.client.send(topic, b"", keys=["k"]) for topic in ("orders", "private")]
        assert await ids(reader, "k") == [own.id]
        assert (await reader.admin.show_message(own.id)).state == "stored"
        with pytest.raises(mqcluster.AccessDenied, match="consume right on topic 'private'"):
            await ids(reader, "k", "private")
        with pytest.raises(mqcluster.AccessDenied, match="consume right on this message's topic"):
            await reader.admin.show_message(private.id)


@pytest.mark.parametrize("level", [0, 18], ids=["dead", "retrying"])
async def test_a_copy_that_is_sent_back_under_another_id_does_not_show_that_message(tmp_path, level):
    operator = Operator(tmp_path / "access")
    operator.add("reader", "--consume orders")
    async with (
        lone_broker(tmp_path / "broker", credentials=operator.server) as broker,
        operator.connect(broker, "reader") as reader,
    ):
        await broker.client.admin.create_topic("orders", 1)
        private = await broker.client.send("private", b"secret", tag="secret", delay=3600)
        origin, (columns_bytes, payload) = (int(private.id[8:], 16), 0, 0, 1), pack_payload([b"own"], NO_COLUMNS)
        async with session(broker, operator.file_of("reader")) as connection:
            await connection.ask(SetOffsets("billing", "orders", ((0, 0),), False))
            connection.send_request(
                2, SendBack("billing", "orders", origin, columns_bytes, level, 16, "token"), payload
            )
            assert (await connection.receive())[0][1] is None
        with pytest.raises(mqcluster.AccessDenied):
            await reader.admin.show_message(private.id)
        story = await broker.client.admin.show_message(private.id)
        assert (story.message.topic, story.message.body, story.state) == ("private", b"secret", "scheduled")


async def test_a_copy_that_is_sent_back_is_shown_with_its_own_contents(broker, client):
    await client.admin.create_topic("orders", 1)
    private = await client.send("private", b"secret", tag="secret")
    await client.admin.delete_topic("private")
    origin, (columns_bytes, payload) = (int(private.id[8:], 16), 0, 0, 1), pack_payload([b"own"], NO_COLUMNS)
    async with session(broker, broker._broker.credentials) as connection:
        await connection.ask(SetOffsets("billing", "orders", ((0, 0),), False))
        connection.send_request(2, SendBack("billing", "orders", origin, columns_bytes, 0, 16, "token"), payload)
        assert (await connection.receive())[0][1] is None
    message = (await client.admin.show_message(private.id)).message
    assert (message.topic, message.body, message.tag) == ("orders", b"own", None)
