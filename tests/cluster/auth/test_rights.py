"""What a user may and may not do, request by request."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio
from samples import sample_request
from support import PATIENCE_S, ask_with_blob, read_bodies, take, until

import mqcluster
from mqcluster.client.client import open_client
from mqcluster.cluster.auth import acl
from mqcluster.cluster.auth.users import ANONYMOUS, User
from mqcluster.cluster.handlers import topics
from mqcluster.cluster.state.subscriptions import no_such_group
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.batch import NO_COLUMNS, pack_payload
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import AccessDenied, ProtocolError, pack_error
from mqcluster.protocol.feature_levels import FEATURE_LEVEL
from mqcluster.protocol.groups import JoinInfo
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.net.connection import Connection, dial, open_connection
from mqcluster.protocol.net.handshake import Caller
from mqcluster.protocol.net.tls import TlsConnection
from mqcluster.protocol.reports import Hold
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.requests.catalog import REQUESTS
from mqcluster.protocol.requests.fetch import Fetch, Seek
from mqcluster.protocol.requests.lookups import ShowMessage
from mqcluster.protocol.requests.members import Acknowledge, Heartbeat, Poll, Receipt
from mqcluster.protocol.requests.name_server import RegisterBroker, RegisterClients, RegisterTopics
from mqcluster.protocol.requests.produce import BatchHeader, CancelMessage, OpenProducer, Send
from mqcluster.protocol.requests.replication import AddBroker, ReadLog, ReadSnapshot
from mqcluster.protocol.requests.request_reply import AwaitReplies
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.requests.transactions import DecideTransactions, PollChecks, Verdict
from mqcluster.protocol.schema import to_plain
from mqcluster.protocol.transactions import ROLLED_BACK
from mqcluster.protocol.util.tasks import background
from tests.cluster.auth.secured import Operator, session

PAYLOAD = pack_payload([b"x"], NO_COLUMNS).data
# What a user whose rights are all on other topics may still ask. Their answers are tested below.
WITHOUT_A_TOPIC = {"OpenProducer", "PollChecks", "EndChecks", "SendReply", "ListTopics", "ListGroups"}
WITHOUT_A_TOPIC |= {"ListTransactions", "Summarise", "ListRoutes", "LeaveRocketMQGroup", "ListSchedules"}
WITHOUT_A_TOPIC |= {"ListTopicRows", "ListSubscriptionRows", "ListQuotas", "ListHeldMessages"}
ENOUGH = {
    Right.PRODUCE: {Right.PRODUCE, Right.ANY},
    Right.CONSUME: {Right.CONSUME, Right.ANY},
    Right.ADMIN: {Right.PRODUCE, Right.CONSUME, Right.ADMIN, Right.ANY},
}


def send_to(producer_id, *topic_names):
    batches = [BatchHeader(name, 0, 1, 0, len(PAYLOAD), checksum(PAYLOAD), None, None) for name in topic_names]
    return Send(producer_id, 1, 1, False, tuple(batches))


async def open_producer(connection):
    return (await connection.ask(OpenProducer())).producer_id


def needing(right):
    return {declaration.__name__ for declaration in REQUESTS.values() if declaration.right is right}


async def undecided(client, topic):
    async with client.transaction(topic, topic, producer_group="checkout") as txn:
        txn.defer()
    return txn.id


@pytest.fixture
async def requests(broker):
    """One of every request, which concerns the topic `private`. Unless listed here, each text is that name."""
    client, name = broker.client, "private"
    (status,) = await client.admin.status()
    timer = await client.send(name, b"later", delay=3600)
    await client.admin.update_group(name, topic=name, tags="*")
    await client.admin.add_schedule(name, name, b"", every=3600)
    feed_id = broker._broker.service.machine.consumer_groups.subscriptions.of_group(name)[0].id
    async with session(broker, broker._broker.credentials) as connection:
        producer_id = await open_producer(connection)
    listed = [
        send_to(producer_id, name),
        CancelMessage(timer.id),
        ShowMessage(timer.id),
        DecideTransactions((Verdict(parse_id(status.id, await undecided(client, name)), ROLLED_BACK, 0),)),
        Heartbeat(JoinInfo(name, name, "", "member", "tags", "*", 0, 0)),
        Poll(feed_id, "member", 1, 1, 1, 0.0),
        Receipt(feed_id, "member", 1, 1, True),
        Acknowledge(feed_id, "member", 1),
        AddBroker(status.id, "member", broker.address),
        ReadSnapshot(status.id, 0, 0),
        ReadLog(status.id, 0, 1),
    ]
    by_type = {type(request): request for request in listed}
    return [by_type.get(declaration) or sample_request(declaration, name) for declaration in REQUESTS.values()]


async def allowed_among(server, credentials, requests):
    """Return the names of the requests that are not refused for lack of a right, or told that their group is hidden."""
    hidden = pack_error(no_such_group("private"))
    allowed = set()
    async with session(server, credentials) as connection:
        for request in requests:
            connection.send_request(1, request)
            error = (await connection.receive())[0][1]
            if error is None or (error[0] != "AccessDenied" and tuple(error) != hidden):
                allowed.add(type(request).__name__)
    return allowed


def test_every_request_declares_its_right():
    for declaration in REQUESTS.values():
        assert any("right" in vars(base) for base in declaration.__mro__ if base is not Request), declaration
    assert needing(Right.PEERS) >= {"AddBroker", "ReadSnapshot", "ReadLog"}


def test_a_request_that_declares_no_right_is_denied():
    class Forgetful(Request[Done], tag=9999):
        pass

    with pytest.raises(AccessDenied):
        acl.check_request(User("root", admin=("*",)), Forgetful(), implied=None)


async def test_no_request_is_read_without_credentials_or_with_wrong_ones(broker, operator, requests, tmp_path):
    login = load_credentials(operator.file_of("admin")).current()

    @asynccontextmanager
    async def stranger(tls):
        sock = await dial(broker.address)
        async with open_connection(TlsConnection(sock, tls, "127.0.0.1") if tls else Connection(sock)) as connection:
            yield connection

    before = await status_without_sizes(broker)

    async def ask(connection, request):
        connection.send((1, *to_plain(request)))
        await connection.reply()

    for request in requests:
        for tls, error in ((None, AccessDenied), (login.tls, ProtocolError)):
            async with stranger(tls) as connection:
                with pytest.raises(error, match=r"only TLS|a Hello is malformed"):
                    await ask(connection, request)
        for claim in (("admin", False), ("admin", True), ("", True), ("nobody", False)):
            async with stranger(login.tls) as connection:
                connection.send((bytes(16), broker.address))
                await connection.receive()
                connection.send(((bytes(32),), *claim, "", "", FEATURE_LEVEL))
                with pytest.raises(AccessDenied):
                    await ask(connection, request)
    assert await status_without_sizes(broker) == before


@pytest.mark.parametrize("right", ENOUGH)
async def test_a_right_on_all_topics_allows_no_request_that_needs_another(broker, operator, requests, right):
    credentials = operator.add("u", f"--{right} '*'")
    beyond = [request for request in requests if request.right not in {Right.LOGIN, *ENOUGH[right]}]
    assert await allowed_among(broker, credentials, beyond) == set()
    async with mqcluster.embed_name_server(listen="127.0.0.1:0", credentials=operator.server) as address:
        assert await allowed_among(SimpleNamespace(address=address), credentials, beyond) == set()


async def test_every_right_on_other_topics_allows_nothing_that_concerns_this_one(broker, operator, requests):
    credentials = operator.add("u", "--admin 'public*' --admin privat --admin rivate --admin PRIVATE")
    before = await status_without_sizes(broker)
    # The checks and the listings would wait, or be answered.
    asked = [request for request in requests if type(request).__name__ not in needing(Right.LOGIN) | WITHOUT_A_TOPIC]
    assert await allowed_among(broker, credentials, asked) == set()
    assert await status_without_sizes(broker) == before


def test_the_requests_that_need_only_a_login_are_few_and_chosen():
    chosen = {
        "ConfirmPiece",
        "Watch",
        "Abandon",
        "Ping",
        "ShowStatus",
        "ListWrittenGroups",
        "MakeDashboardLink",
        "ShowGateway",
    }
    assert needing(Right.LOGIN) == chosen


async def test_a_schedule_is_seen_and_changed_by_the_rights_on_its_topic(broker, operator):
    await broker.client.admin.add_schedule("theirs", "private", b"secret", every=3600)
    operator.add("lead", "--admin 'orders.*'")
    operator.add("shop", "--produce '*'")
    async with operator.connect(broker, "lead") as lead, operator.connect(broker, "shop") as shop:
        own = await lead.admin.add_schedule("ours", "orders.eu", b"", every=3600)
        for topic in ("private", "orders.eu"):
            await shop.send(topic, b"", delay=3600)
        assert [message.topic for message in await lead.admin.delayed_messages()] == ["orders.eu"]
        assert (await lead.admin.schedules(), await shop.admin.schedules()) == ([own], [])
        for denied in (
            lambda: lead.admin.add_schedule("theirs", "orders.eu", b"", every=1),
            lambda: lead.admin.add_schedule("ours", "private", b"", every=1),
            lambda: lead.admin.remove_schedule("theirs"),
            lambda: shop.admin.add_schedule("new", "orders.eu", b"", every=1),
            lambda: shop.admin.delayed_messages("orders.eu"),
        ):
            with pytest.raises(AccessDenied):
                await denied()
    assert [info.topic for info in await broker.client.admin.schedules()] == ["orders.eu", "private"]


async def test_what_each_right_allows_through_the_library(broker, operator):
    for name, right in (("shop", Right.PRODUCE), ("billing", Right.CONSUME), ("lead", Right.ADMIN)):
        operator.add(name, f"--{right} 'orders.*'")
    topic = "orders.eu"
    async with (
        operator.connect(broker, "shop") as shop,
        operator.connect(broker, "billing") as billing,
        operator.connect(broker, "lead") as lead,
    ):
        await lead.admin.create_topic(topic, 1)
        await lead.admin.update_group("g", max_retries=0)
        await shop.cancel((await shop.send(topic, b"never", delay=3600)).id)
        async with shop.transaction(topic, b"paid", producer_group="checkout"):
            pass
        async with billing.subscribe(topic, group="g") as messages:
            (message,) = await take(messages, 1)
            message.retry()
        assert await read_bodies(billing, topic) == [b"paid"]
        assert [letter.message.body for letter in await billing.admin.dead_letters("g")] == [b"paid"]
        assert await lead.admin.purge("g") == 1
        async with background() as nursery:
            nursery.start_soon(lambda: billing.respond("orders.price", lambda m: m.body * 2, group="pricing"))
            assert await shop.request("orders.price", b"4", timeout=PATIENCE_S) == b"44"
        for denied in (
            lambda: shop.send("stock", b""),
            lambda: billing.send(topic, b""),
            lambda: read_bodies(shop, topic),
            lambda: take_from_group(shop, topic),
            lambda: billing.admin.purge("g"),
            lambda: shop.admin.delete_topic(topic),
            lambda: lead.admin.transfer(broker.address),
            lambda: lead.admin.scrub(),
        ):
            with pytest.raises(AccessDenied, match=r"(lacks the \w+|has no) right.*mqcluster user grant"):
                await denied()
        await lead.admin.delete_topic(topic)


async def status_without_sizes(broker):
    """The topics' sizes are counted now and then, so they may change though nothing is sent."""
    return [status._replace(largest_topics=()) for status in await broker.client.admin.status()]


async def take_from_group(client, topic):
    async with client.subscribe(topic, group="g") as messages:
        await take(messages, 1)


async def test_listings_show_only_the_users_topics(broker, operator, monkeypatch):
    monkeypatch.setattr(topics, "_QUEUES_PER_PAGE", 1)
    client = broker.client
    for topic in ("a", "b", "mine", "y", "z"):
        await undecided(client, topic)
        for group in (f"of-{topic}", "shared"):
            await client.admin.update_group(group, topic=topic, tags="*")
    operator.add("u", "--admin mine")
    async with operator.connect(broker, "u") as user:
        assert [info.name for info in await user.admin.topics()] == ["mine"]
        assert [info.name for info in await user.admin.groups()] == ["of-mine", "shared"]
        assert [feed.topic for feed in (await user.admin.group("shared")).feeds] == ["mine"]
        assert [txn.message.topic for txn in await user.admin.transactions()] == ["mine"]
        with pytest.raises(AccessDenied) as refusal:
            await user.admin.update_group("shared", max_retries=1)
        assert "'a'" not in str(refusal.value)


async def test_status_names_what_holds_the_log_only_to_its_users(broker, operator, monkeypatch):
    held = broker._broker.status()._replace(held_by=Hold("g", "private", None))
    monkeypatch.setattr(broker._broker, "status", lambda: held)
    for name, topic, expected in (("outsider", "mine", None), ("insider", "private", held.held_by)):
        operator.add(name, f"--produce {topic}")
        async with operator.connect(broker, name) as user:
            assert (await user.admin.status())[0].held_by == expected


async def test_a_refusal_at_the_size_limit_does_not_name_what_holds_the_log(broker, operator):
    client = broker.client
    await client.admin.create_topic("private", retention_size="1KiB")
    await client.admin.update_group("secret-group", topic="private", tags="*")
    with pytest.raises(mqcluster.DiskFull, match="mqcluster status") as refusal, trio.fail_after(30):
        while True:
            await client.send("private", b"more")
    operator.add("outsider", "--produce mine")
    async with operator.connect(broker, "outsider") as user:
        assert not (await user.admin.status())[0].largest_topics
    assert "secret" not in str(refusal.value)


async def test_only_a_peer_registers_at_a_name_server(operator, tmp_path):
    stranger = Operator(tmp_path / "other")
    news = ("127.0.0.1:1", "DefaultCluster", "intruder", "0" * 32, 1, True, ("127.0.0.1:1",))
    async with mqcluster.embed_name_server(listen="127.0.0.1:0", credentials=operator.server) as address:
        server = SimpleNamespace(address=address)
        for credentials in (None, stranger.server, operator.file_of("admin")):
            for request in (
                RegisterBroker(news),
                RegisterTopics(True, (("t", (4, 4)),), ()),
                RegisterClients(True, (), ()),
            ):
                with pytest.raises(AccessDenied):
                    async with session(server, credentials) as connection:
                        await connection.ask(request)
        for registered in ([], ["intruder"]):
            async with session(server, operator.server) as peer, session(server, operator.server) as watcher:
                if registered:
                    await peer.ask(RegisterBroker(news))
                view = await watcher.ask(Watch("watcher"))
                assert [listing.name for listing in view.directory] == registered


async def test_a_checker_gets_only_the_transactions_of_its_topics(tmp_path, operator):
    async with mqcluster.embed(
        tmp_path / "b", listen="127.0.0.1:0", credentials=operator.server, transaction_timeout=0
    ) as broker:
        for topic in ("private", "mine"):
            await undecided(broker.client, topic)
        async with session(broker, operator.add("u", "--produce mine")) as connection:
            checks, blob = await ask_with_blob(connection, PollChecks("checkout", "checker"))
    assert [row.topic for row in checks.rows] == ["mine"] and b"private" not in bytes(blob)


async def test_no_user_can_take_the_place_of_anothers_send_or_collect_its_replies(broker, operator):
    await broker.client.admin.create_topic("t")
    async with (
        session(broker, operator.add("owner", "--produce t")) as owner,
        session(broker, operator.add("other", "--produce '*'")) as other,
    ):
        producer_id = await open_producer(owner)
        other.send_request(1, send_to(producer_id, "t"), PAYLOAD)
        with pytest.raises(AccessDenied):
            await other.reply()
        assert await read_bodies(broker.client, "t") == []
        owner.send_request(1, send_to(producer_id, "t"), PAYLOAD)
        await owner.reply()
        assert await read_bodies(broker.client, "t") == [b"x"]
        await owner.ask(AwaitReplies("owner/1", False))
        with pytest.raises(AccessDenied):
            await other.ask(AwaitReplies("owner/1", False))


async def test_a_send_is_refused_whole_if_any_batch_is_for_another_topic(broker, operator):
    for topic in ("mine", "private"):
        await broker.client.admin.create_topic(topic)
    async with session(broker, operator.add("u", "--produce mine")) as connection:
        producer_id = await open_producer(connection)
        connection.send_request(1, send_to(producer_id, "mine", "private"), PAYLOAD * 2)
        with pytest.raises(AccessDenied, match="topic 'private'"):
            await connection.reply()
    assert [info.messages for info in await broker.client.admin.topics()] == [0, 0]


async def test_an_id_that_means_nothing_yet_gives_no_way_in(broker, operator):
    (status,) = await broker.client.admin.status()
    async with session(broker, operator.add("u", "--admin mine")) as connection:
        for request in (
            CancelMessage(f"{status.id[:8]}{2**40:016x}"),
            DecideTransactions((Verdict(2**40, ROLLED_BACK, 0),)),
        ):
            with pytest.raises(AccessDenied):
                await connection.ask(request)


async def test_changed_rights_reach_open_connections_and_waiting_reads(broker, operator):
    await broker.client.admin.create_topic("t", 1)
    async with session(broker, operator.add("u", "--consume t --consume other")) as reader:
        topic_id = (await reader.ask(Seek("t", None))).topic_id
        reader.send_request(2, Fetch("t", topic_id, 1, ((0, 0),), "tags", "*", 60.0))

        async def may_read():
            reader.send_request(1, Seek("t", None))
            return (await reader.receive())[0][1] is None

        async def may_not_read():
            return not await may_read()

        assert await may_read()
        operator.run("user revoke u --consume t")
        await until(may_not_read)
        await broker.client.send("t", b"after the change")
        with pytest.raises(AccessDenied):
            await reader.reply()
        operator.run("user grant u --consume t")
        await until(may_read)


async def test_a_revoked_topic_does_not_go_on_failing_the_sends_that_travel_with_it(broker, operator):
    operator.add("u", "--produce kept --produce lost")
    async with operator.connect(broker, "u") as user:

        async def refused():
            try:
                await user.send("lost", b"")
            except AccessDenied:
                return True

        await user.send("kept", b"")
        assert not await refused()
        operator.run("user revoke u --produce lost")
        await until(refused)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refused)
            nursery.start_soon(user.send, "kept", b"")
    assert (await broker.client.admin.topic("kept")).messages == 2


async def test_a_gateway_acts_with_the_users_rights_and_no_more(broker, operator):
    operator.add("u", "--produce mine")
    access = broker._broker.access
    async with (
        open_client([broker.address], access.acting_as(access.user("u")), PATIENCE_S, wait=True) as user,
        open_client([broker.address], access.acting_as(ANONYMOUS), PATIENCE_S, wait=True) as anonymous,
    ):
        await user.send("mine", b"1")
        await anonymous.send("any", b"2")
        assert await read_bodies(anonymous, "mine") == [b"1"]
        for denied in (lambda: user.send("any", b""), lambda: anonymous.admin.delete_topic("any")):
            with pytest.raises(AccessDenied):
                await denied()


async def test_neither_a_user_nor_another_clusters_broker_can_be_a_peer(broker, operator, tmp_path):
    (status,) = await broker.client.admin.status()
    other = Operator(tmp_path / "other")
    (other.server / "authorities.pem").write_text((operator.server / "authorities.pem").read_text())
    access = broker._broker.access
    for credentials, complaint in (
        (operator.file_of("admin"), "is a user, not a broker"),
        (access.acting_as(access.user("admin")), "is a user, not a broker"),
        (other.server, "different peer secrets"),
    ):
        with pytest.raises(AccessDenied, match=complaint):
            async with session(broker, credentials, Caller(status.id, "member")):
                pass
    with pytest.raises(AccessDenied, match="not a folder"):
        async with mqcluster.embed(tmp_path / "b", listen="127.0.0.1:0", credentials=operator.file_of("admin")):
            pass


async def test_held_messages_are_listed_only_for_the_topics_that_a_user_may_see(broker, operator):
    operator.add("lead", "--consume public")
    for topic in ("public", "private"):
        await broker.client.send(topic, b"")
    async with broker.client.subscribe(["public", "private"], group="g") as subscription:
        assert {(await anext(subscription)).topic for _ in range(2)} == {"public", "private"}
        async with operator.connect(broker, "lead") as lead:
            assert [held.topic for held in await lead.admin.held_messages("g")] == ["public"]
