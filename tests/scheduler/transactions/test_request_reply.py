"""Each caller gets its own responder's result or error, and leaves nothing behind."""

import time
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from support import ask_with_blob, find_leader, read_all, until

import mqcluster
from mqcluster.client.message import REQUEST_PROPERTY
from mqcluster.cluster.handlers import request_reply
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.request_reply import AwaitReplies, SendReply
from mqcluster.protocol.util.tasks import background


@asynccontextmanager
async def responding(client, handler, **options):
    async with background() as nursery:
        nursery.start_soon(partial(client.respond, "t", handler, group="g", drain_timeout=0, **options))
        yield nursery


def line_to(broker):
    return connect_to(broker.address, load_credentials())


async def collect(connection):
    page, blob = await ask_with_blob(connection, AwaitReplies("caller", True))
    return [header.correlation_id for header in page.replies], bytes(blob)


async def test_results_and_errors_go_back_to_the_caller(client):
    answers = {b"bytes": b"\xff", b"text": "\N{EURO SIGN}", b"none": None, b"number": 1}
    answers[b"huge"] = bytes(MAX_BODY_BYTES + 1)
    handled = []

    def handler(message):
        handled.append((message.body, message.tag, message.properties))
        return answers[message.body]

    async with responding(client, handler):
        assert (await client.request("t", b"bytes", tag="x", properties={"a": "1"})).body == b"\xff"
        assert await client.request("t", b"text") == "\N{EURO SIGN}".encode()
        assert await client.request("t", b"none") == b""
        for body, error in ((b"other", "KeyError: b'other'"), (b"number", "bytes or str"), (b"huge", "4 MiB")):
            with pytest.raises(mqcluster.RequestFailed, match=error):
                await client.request("t", body)
    assert handled[0] == (b"bytes", "x", {"a": "1"})
    assert len(handled) == 6


async def test_an_error_too_long_or_unencodable_still_arrives(client):
    def handler(message):
        raise ValueError("\udc80" + "x" * 5000)

    async with responding(client, handler):
        with pytest.raises(mqcluster.RequestFailed, match=r"ValueError: \?xxx"):
            await client.request("t", b"")


async def test_many_callers_each_get_their_own_and_leave_nothing_behind(broker, client):
    got = {}

    async def handler(message):
        await trio.sleep(int(message.body) % 3 / 200)
        return b"re " + message.body

    async def call(caller, number):
        got[number] = await caller.request("t", b"%d" % number)

    async def run_caller(first):
        async with mqcluster.connect(broker.address) as caller, trio.open_nursery() as nursery:
            for number in range(first, first + 50):
                nursery.start_soon(call, caller, number)

    async with responding(client, handler):
        async with trio.open_nursery() as nursery:
            for first in range(0, 200, 50):
                nursery.start_soon(run_caller, first)
        assert got == {number: b"re %d" % number for number in range(200)}
        state = broker._broker.service.leader.mailboxes
        await until(lambda: not (state._mailboxes or state._callers or state._held_bytes))
    assert len(await client.admin.topics()) == len(await client.admin.groups()) == 1


async def test_more_of_the_largest_replies_than_a_mailbox_holds_all_arrive(client, monkeypatch):
    monkeypatch.setattr(request_reply, "_HELD_BYTES_PER_CALLER", 1)
    got, waiting, all_came = {}, [], trio.Event()

    async def handler(message):
        waiting.append(message)
        if len(waiting) == 3:
            all_came.set()
        await all_came.wait()
        return message.body * MAX_BODY_BYTES

    async def call(byte):
        got[byte] = await client.request("t", byte)

    async with responding(client, handler), trio.open_nursery() as nursery:
        for byte in (b"a", b"b", b"c"):
            nursery.start_soon(call, byte)
    assert got == {byte: byte * MAX_BODY_BYTES for byte in (b"a", b"b", b"c")}


async def test_a_late_responder_skips_the_expired_and_what_is_no_request(client):
    handled = []

    async def give_up():
        with pytest.raises(mqcluster.Error, match="deadline"):
            await client.request("t", b"expired", queue=0, timeout=1)

    await client.send("t", b"plain", queue=0)
    async with trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(give_up)
    await trio.sleep(0.3)
    async with responding(client, lambda message: handled.append(message.body), concurrency=1):
        await client.request("t", b"fresh", queue=0)
    assert handled == [b"fresh"]
    assert b"expired" in [message.body for message in await read_all(client, "t")]


async def test_a_reply_that_comes_after_its_deadline_answers_no_other_request(client, clock):
    started, release = trio.Event(), trio.Event()

    async def handler(message):
        if message.body == b"slow":
            started.set()
            clock.jump(5)
            await release.wait()
        return message.body

    async with responding(client, handler, concurrency=1):
        await client.request("t", b"warm")
        with pytest.raises(mqcluster.UnknownOutcome, match="no reply came before the deadline"):
            await client.request("t", b"slow", timeout=5)
        assert started.is_set()
        release.set()
        assert await client.request("t", b"next") == b"next"


async def test_an_answer_that_a_busy_caller_reads_late_does_not_shorten_its_deadlines(client, monkeypatch):
    async with responding(client, lambda message: message.body) as nursery:
        await client.request("t", b"warm")
        receive = client._mailboxes["default"]._receive

        def receive_late(*arguments):
            time.sleep(0.5)
            receive(*arguments)

        monkeypatch.setattr(client._mailboxes["default"], "_receive", receive_late)
        for _ in range(2):  # the first is answered through the poll that was open already
            await client.request("t", b"read late")
        asked_ms = time.time() * 1000
        nursery.start_soon(partial(client.request, "unanswered", b"", timeout=60))
        (request,) = await until(lambda: read_all(client, "unanswered"))
    assert int(request.all_properties[REQUEST_PROPERTY].split()[2]) > asked_ms + 59_600


async def test_a_reply_outlasts_a_connected_callers_pause(broker, client, monkeypatch):
    monkeypatch.setattr(request_reply, "_HOLD_S", 0.05)
    async with line_to(broker) as (caller, _), line_to(broker) as (responder, _):
        caller.send_request(2, AwaitReplies("caller", True))
        await until(lambda: broker._broker.service.leader.mailboxes._mailboxes)
        for number in (1, 2):
            responder.send_request(2, SendReply("caller", number, None), b"reply")
            await responder.reply()
        await caller.reply()
        with trio.fail_after(10):
            assert await collect(caller) == ([2], b"reply")


async def test_a_reply_lost_with_the_callers_connection_is_sent_again(broker, client, monkeypatch):
    monkeypatch.setattr(request_reply, "_HOLD_S", 60)
    async with line_to(broker) as (responder, _):
        responder.send_request(2, SendReply("caller", 7, None), b"reply")
        for _ in range(2):
            async with line_to(broker) as (caller, _):
                with trio.fail_after(10):
                    assert await collect(caller) == ([7], b"reply")


async def test_a_poll_that_its_caller_has_replaced_takes_no_reply(broker, client):
    async with line_to(broker) as (caller, _):
        caller.send_request(2, AwaitReplies("caller", True))
        await until(lambda: broker._broker.service.leader.mailboxes._mailboxes)
        caller.send_request(3, AwaitReplies("caller", True))
        with trio.fail_after(10):
            (request_id, _, (*_, headers)), _ = await caller.receive()
    assert (request_id, headers) == (2, ())


async def test_a_request_is_answered_once_although_the_leader_goes_while_it_is_handled(group):
    async with mqcluster.connect(group.addresses) as caller, mqcluster.connect(group.addresses) as responder:
        failed_over = []

        async def handler(message):
            if not failed_over:
                failed_over.append(True)
                await group.stop(await find_leader(responder), abruptly=True)
            return message.body

        async with responding(responder, handler):
            for body in (b"first", b"second", b"third"):
                assert await caller.request("t", body) == body


async def test_replies_arrive_after_the_lead_has_gone_and_come_back(group):
    async with mqcluster.connect(group.addresses) as client, responding(client, lambda message: message.body):
        await client.request("t", b"warm")
        first = await find_leader(client)
        await client.admin.transfer(next(address for address in group.addresses if address != first))
        await client.admin.transfer(first)
        for body in (b"first", b"second", b"third"):
            assert await client.request("t", body) == body


async def test_a_request_that_repeats_a_dedup_key_fails_at_once_since_no_reply_would_come(client):
    await client.send("rpc", b"first", dedup_key="k")
    with pytest.raises(mqcluster.Conflict, match="would get no reply"):
        await client.request("rpc", b"again", dedup_key="k", timeout=5)
