"""Who gets what from the HTTP port."""

import socket
from contextlib import AsyncExitStack

import pytest
import trio
from support import PATIENCE_S, lone_broker, take, until

import mqcluster
from mqcluster.client.client import Client
from mqcluster.gateway.http import tokens
from mqcluster.gateway.http.api.catalog import ACTIONS, READS
from mqcluster.gateway.http.server import MAX_CONNECTIONS
from mqcluster.protocol.net.address import free_addresses
from tests.cluster.auth.secured import Operator

CALLS = [(name, "GET") for name in READS] + [(name, "POST") for name in [*ACTIONS, "logout"]]


async def bury(client, topic, group):
    await client.admin.update_group(group, max_retries=0)
    receipt = await client.send(topic, b"the body", keys=["k"])
    async with client.subscribe(topic, group=group) as messages:
        (await take(messages, 1))[0].retry("it broke")
    return receipt.id


async def test_no_call_is_answered_without_a_login(site):
    name, ends_at, login_id, signature = site.token.split("~")
    wrong = ["", "null", "~~", "~~~", "é", f"{name}~{ends_at}~{signature}", f"{name}~{ends_at}~é~{signature}"]
    wrong += [f"{name}~{int(ends_at) + 1}~{login_id}~{signature}", f"local~{ends_at}~{login_id}~{signature}"]
    for call, method in CALLS:
        assert (await site.fetch(f"/api/{call}?login={site.token}", method, Cookie=f"token={site.token}")).status == 401
    for token in wrong:
        assert (await site.api("overview", Authorization=f"Bearer {token}".strip())).status == 401
    assert (await site.api("overview")).status == 200


async def test_a_login_ends_and_cannot_be_renewed_from_the_page(broker, client, visit, clock):
    site = visit((await client.admin.dashboard_links(valid_for=600))[broker.address])
    renewed = visit((await site.api("links")).json["links"][broker.address])
    assert (await renewed.api("login")).status == 200
    clock.move_wall(660)
    assert [(await each.api("login")).status for each in (site, renewed)] == [401, 401]
    with pytest.raises(mqcluster.LimitExceeded, match="30d"):
        await client.admin.dashboard_links(valid_for=31 * 86_400)


async def test_logging_out_ends_the_links_that_came_of_the_login_and_no_other(broker, client, site, visit):
    other = visit((await client.admin.dashboard_links())[broker.address])
    renewed = visit((await site.api("links")).json["links"][broker.address])
    for _ in range(2):
        assert (await renewed.api("logout", "POST")).json == {"everywhere": True}
    assert [(await each.api("links")).status for each in (site, renewed, other)] == [401, 401, 200]


async def test_logging_out_reaches_other_broker_groups_and_needs_nothing_of_one_without_a_dashboard(visit, tmp_path):
    async with mqcluster.embed_name_server(listen="127.0.0.1:0") as names, AsyncExitStack() as stack:
        brokers = []
        for name, http in (("east", "127.0.0.1:0"), ("west", "127.0.0.1:0"), ("plain", None)):
            broker = lone_broker(tmp_path / name, broker_group=name, namesrv=names, http=http)
            brokers.append(await stack.enter_async_context(broker))

        async def knows_all():
            return len(await brokers[0].client.admin.status()) == 3

        await until(knows_all)
        links = await brokers[0].client.admin.dashboard_links()
        east, west = (visit(links[broker.address]) for broker in brokers[:2])
        assert (await west.api("login")).status == 200

        async def has_ended_everywhere():
            return (await east.api("logout", "POST")).json["everywhere"]

        await until(has_ended_everywhere)
        assert (await west.api("login")).status == 401


async def test_a_login_stays_ended_when_there_are_too_many_to_remember(broker, client, visit, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_ENDED_LOGINS", 2)
    ended = []
    for _ in range(4):
        ended.append(site := visit((await client.admin.dashboard_links())[broker.address]))
        assert (await site.api("logout", "POST")).status == 200
        assert {(await each.api("login")).status for each in ended} == {401}


async def test_a_login_is_of_no_use_at_another_broker_with_the_same_secret(site, visit, tmp_path):
    async with lone_broker(tmp_path / "other", http="127.0.0.1:0") as other:
        elsewhere = visit((await other.client.admin.dashboard_links())[other.address])
        assert (await elsewhere.api("login", Authorization=f"Bearer {site.token}")).status == 401


async def test_only_loopback_names_are_answered(site):
    for host in ("site.test", f"site.test:{site.url.port}", "127.0.0.1.site.test", "localhost.site.test:80", ""):
        for path in ("/", "/metrics", "/api/overview"):
            assert (await site.fetch(path, Host=host, Authorization=f"Bearer {site.token}")).status == 403
    for host in ("localhost:1234", "LOCALHOST", "[::1]:80", "[::1]"):
        assert (await site.fetch("/metrics", Host=host)).status == 200


async def test_only_a_post_from_the_page_itself_acts(client, site):
    await bury(client, "orders", "billing")
    for origin in ("http://site.test", "http://127.0.0.1:1", "null"):
        for method in ("POST", "OPTIONS"):
            reply = await site.api("redrive?group=billing", method, Origin=origin)
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert (await site.api("redrive?group=billing")).status == 405
    assert (await site.api("redrive?group=billing", "POST", Origin=f"http://{site.url.netloc}")).json == {"count": 1}


async def test_bad_input_is_told_why(site):
    for call, status, words in [
        ("topic", 400, "no name"),
        ("topic?name=a/b", 400, "not a valid topic name"),
        ("topic?name=%ff%00", 400, "not a valid topic name"),
        ("group?name=nobody", 404, "no consumer group"),
        ("topics?after=7", 400, "first page"),
        ("topics?order=colour", 400, "no order"),
        ('newest?topic=t&after={"default":[0,-1]}', 400, "first page"),
        ("message?id=42", 400, "not a message id"),
    ]:
        reply = await site.api(call)
        assert (reply.status, words in reply.json["error"]) == (status, True)
    assert (await site.fetch("/../app.py")).status == 404


async def test_long_lists_and_bodies_are_cut(client, site):
    await client.send_batch("orders", ["é" * 1000] * 150, keys=["k"])
    found = (await site.api("find?topic=orders&key=k")).json
    assert (len(found["rows"]), bool(found["next"]), found["rows"][0]["body"]) == (50, True, "é" * 150)
    receipt = await client.send("orders", b"\xff" * 2**20)
    message = (await site.api(f"message?id={receipt.id}")).json
    assert (message["body"].split(), message["truncated"], message["size_bytes"]) == (["ff"] * 2**16, True, 2**20)


async def test_garbage_and_idle_connections_keep_nobody_out(site, client):
    address = (site.url.hostname, site.url.port)
    upgrade = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: "
    garbage = [b"\x16\x03\x01\0\0", b"GET /" + b"a" * 100_000, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 50]
    garbage += [upgrade + b"websocket\r\n\r\n", upgrade + b"h2c\r\nHTTP2-Settings: \xff\r\n\r\n"]
    unfinished = b"POST /metrics HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    streams = []
    for data in garbage + [unfinished] * (2 * MAX_CONNECTIONS):
        streams.append(await trio.open_tcp_stream(*address))
        await streams[-1].send_all(data)
    assert (await site.fetch("/healthz")).status == 200
    await client.send("orders", b"x")
    for stream in streams:
        await stream.aclose()


async def test_a_client_that_reads_nothing_does_not_keep_the_broker_from_stopping(visit, tmp_path):
    with socket.socket() as sock, trio.fail_after(PATIENCE_S):
        async with lone_broker(tmp_path / "stopping", http="127.0.0.1:0") as broker:
            await broker.client.send_batch("orders", [b"x"] * 100, keys=["k"], properties={"p": "\0" * 30_000})
            site = visit((await broker.client.admin.dashboard_links())[broker.address])
            sock.connect((site.url.hostname, site.url.port))
            head = f"Host: localhost\r\nAuthorization: Bearer {site.token}"
            sock.sendall(f"GET /api/find?topic=orders&key=k HTTP/1.1\r\n{head}\r\n\r\n".encode())
            await trio.lowlevel.wait_readable(sock)
            await site.fetch("/healthz")
        assert sock.recv(12) == b"HTTP/1.1 200"


async def test_another_address_needs_credentials_and_a_taken_port_is_named(site, tmp_path):
    with pytest.raises(mqcluster.InvalidRequest, match="mqcluster access init"):
        async with mqcluster.embed(tmp_path / "open", listen=free_addresses(1)[0], http="0.0.0.0:0"):
            pass
    assert not (tmp_path / "open").exists()
    with pytest.raises(mqcluster.BrokerFailed, match=r"already in use.*--http"):
        async with lone_broker(tmp_path / "second", http=site.url.netloc):
            pass


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path / "access")


@pytest.fixture
async def log_in(operator, visit, tmp_path):
    """Adds a user to a broker with TLS, and gives that user's view. Two topics each have things that wait."""
    async with lone_broker(tmp_path / "secured", http="127.0.0.1:0", credentials=operator.server) as broker:

        async def log_in(name, rights):
            operator.add(name, rights)
            await until(lambda: broker._broker.access.user(name))
            async with operator.connect(broker, name) as client:
                link = (await client.admin.dashboard_links())[broker.address]
            return visit(link, operator.server / "authorities.pem")

        log_in.letters, log_in.transactions = {}, {}
        for topic in ("public", "private"):
            log_in.letters[topic] = await bury(broker.client, topic, f"{topic}-readers")
            async with broker.client.transaction(topic, b"half", producer_group="checkout") as txn:
                txn.defer()
            log_in.transactions[topic] = txn.id
        yield log_in


async def test_a_user_sees_and_does_what_the_broker_allows(log_in):
    def calls(topic):
        reads = [f"topic?name={topic}", f"group?name={topic}-readers", f"dead-letters?group={topic}-readers"]
        reads += [f"find?topic={topic}&key=k", f"message?id={log_in.letters[topic]}", f"newest?topic={topic}"]
        actions = [f"redrive?group={topic}-readers", f"resume?id={log_in.transactions[topic]}"]
        return [(call, "GET") for call in reads] + [(call, "POST") for call in actions]

    for right, allowed in (("produce", "YYnnnnnY"), ("consume", "YYYYYYnn"), ("admin", "YYYYYYYY")):
        site = await log_in(right + "-user", f"--{right} public")
        overview = await site.api("overview")
        totals = overview.json["totals"]
        assert (totals["topics"], totals["dead_letters"], totals["undecided"]) == (1, 1, right == "admin")
        lists = [(await site.api(call)).text for call in ("topics", "groups", "with-dead-letters", "transactions")]
        assert "public-readers" in lists[1]
        assert "private" not in overview.text + "".join(lists)
        assert ((await site.api("lanes")).status, (await site.api("quotas")).json["rows"]) == (403, [])
        for call, method in calls("private"):
            reply = await site.api(call, method)
            assert reply.status == 403 or "there is no consumer group" in reply.text
            if "readers" in call:  # a hidden group gets the very answer of one that does not exist
                absent = await site.api(call.replace("private", "absent"), method)
                assert (absent.status, absent.text.replace("absent", "private")) == (reply.status, reply.text)
        statuses = [(await site.api(*call)).status for call in calls("public")]
        assert statuses == [200 if answer == "Y" else 403 for answer in allowed]
    assert site.url.scheme == "https"
    assert (await site.metrics())["topics"] == 2


async def test_a_login_follows_its_user(log_in, operator):
    async def gives(site, call, status):
        return (await site.api(call)).status == status

    for command, status in (("revoke {} --consume public", 403), ("rotate {}", 401), ("remove {} --yes", 401)):
        site = await log_in(name := command.split()[0], "--consume public --produce other")
        assert await gives(site, "dead-letters?group=public-readers", 200)
        await trio.to_thread.run_sync(operator.run, "user " + command.format(name))
        await until(lambda site=site, status=status: gives(site, "dead-letters?group=public-readers", status))


async def test_the_client_of_a_removed_user_is_closed_instead_of_dialling_on(log_in, operator, monkeypatch):
    closed, close = [], Client._close
    site = await log_in("leaver", "--consume public")
    assert (await site.api("overview")).status == 200
    monkeypatch.setattr(Client, "_close", lambda client: (closed.append(client), close(client)))
    await trio.to_thread.run_sync(operator.run, "user remove leaver --yes")
    await until(lambda: closed)
