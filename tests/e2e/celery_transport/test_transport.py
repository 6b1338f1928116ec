"""The transport through kombu and Celery's sending side, with no worker."""

from datetime import timedelta

import kombu
import pytest
import trio
from celery import Celery
from kombu.exceptions import ChannelError
from support import PATIENCE_S, lone_broker

from mqcluster import blocking
from mqcluster.celery.bindings import Binding
from mqcluster.celery.names import Names
from mqcluster.celery.shared_hosts import Target
from mqcluster.celery.transport import read_target
from mqcluster.protocol.limits import check_name
from tests.cluster.auth.secured import Operator

QUEUE = kombu.Queue("celery")


@pytest.fixture
def app(mqcluster_broker):
    with Celery(broker="mqcluster://", set_as_current=False) as app:
        yield app


class Reader:
    """A kombu consumer that keeps what it gets, unacknowledged."""

    def __init__(self, app, prefetch_count=0, queue=QUEUE):
        self.connection = app.connection()
        self.messages = []
        self.consumer = self.connection.Consumer([queue], on_message=self.messages.append)
        self.consumer.qos(prefetch_count=prefetch_count)
        self.consumer.consume()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.release()

    def tasks(self, count):
        while len(self.messages) < count:
            self.connection.drain_events(timeout=PATIENCE_S)
        return [message.headers["task"] for message in self.messages]

    def assert_nothing_comes(self):
        with pytest.raises(TimeoutError):
            self.connection.drain_events(timeout=0.2)


def test_a_countdown_waits_in_the_brokers_and_comes_once(app, mqcluster_broker):
    app.send_task("later", countdown=timedelta(days=30).total_seconds())
    with Reader(app) as reader:
        mqcluster_broker.advance("29d")
        reader.assert_nothing_comes()
        mqcluster_broker.advance("2d")
        assert reader.tasks(1) == ["later"]
        mqcluster_broker.advance("30d")
        reader.assert_nothing_comes()


def test_an_option_that_is_not_a_property_is_left_out(app):
    app.send_task("task", reply_to="somebody", own_option=object())
    with Reader(app) as reader:
        reader.tasks(1)
        assert reader.messages[0].properties["reply_to"] == "somebody"
        assert "own_option" not in reader.messages[0].properties


def test_a_higher_priority_goes_first(app):
    for priority in (None, 2, 5, 9):
        app.send_task(f"priority {priority}", priority=priority)
    with Reader(app, prefetch_count=1) as reader:
        for count in range(1, 5):
            reader.tasks(count)
            reader.messages[-1].ack()
        assert reader.tasks(4) == ["priority 9", "priority 5", "priority 2", "priority None"]


def test_what_is_past_one_workers_prefetch_goes_to_another(app):
    for name in "abcd":
        app.send_task(name)
    with Reader(app, prefetch_count=2) as first:
        assert first.tasks(2) == ["a", "b"]
        first.assert_nothing_comes()
        with Reader(app) as second:
            assert second.tasks(2) == ["c", "d"]


def test_a_cancelled_consumer_can_still_acknowledge_and_gives_the_rest_back_on_closing(app):
    for name in "ab":
        app.send_task(name)
    with Reader(app) as first:
        first.tasks(2)
        first.consumer.cancel()
        app.send_task("c")
        with Reader(app) as second:
            assert second.tasks(1) == ["c"]
            first.messages[0].ack()
            first.connection.release()
            assert second.tasks(2) == ["c", "b"]
            second.assert_nothing_comes()


def test_a_publish_that_is_repeated_after_a_lost_answer_is_stored_once(app, mqcluster_broker):
    app.send_task("first")
    send = blocking.Client.send

    def lose_the_answer(*arguments, **options):
        patch.undo()
        send(*arguments, **options)
        raise blocking.UnknownOutcome("the answer was lost")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocking.Client, "send", lose_the_answer)
        app.send_task("second")
    assert mqcluster_broker.client.admin.topic("celery.celery").messages == 2


def test_two_tasks_with_one_id_are_both_stored(app, mqcluster_broker):
    for _ in range(2):
        app.send_task("replaced", task_id="the-same")
    assert mqcluster_broker.client.admin.topic("celery.celery").messages == 2


def test_a_sender_routes_by_the_bindings_that_another_process_declared(app):
    feeds = kombu.Queue("feeds", kombu.Exchange("news", "topic"), routing_key="feed.*")
    with app.connection() as connection:
        feeds(connection.channel()).declare()
    app.send_task("import", exchange="news", routing_key="feed.sport")
    with pytest.raises(ChannelError, match="no queue is bound to the exchange 'news' for the routing key 'weather'"):
        app.send_task("lost", exchange="news", routing_key="weather")
    with Reader(app, queue=feeds) as reader:
        assert reader.tasks(1) == ["import"]


def test_a_plain_message_reaches_a_queue_that_another_process_declared(app, mqcluster_broker):
    with app.connection() as connection:
        QUEUE(connection.channel()).declare()
    with kombu.Connection("mqcluster://") as connection:  # the last has closed, and its client with it
        connection.Producer().publish("not a task", routing_key="celery")
    assert mqcluster_broker.client.admin.topic("celery.celery").messages == 1


async def test_the_right_admin_on_its_virtual_host_is_all_that_a_user_needs(tmp_path):
    def use(url):
        with Celery(broker=url, set_as_current=False) as app:
            app.send_task("task")
            with Reader(app) as reader:
                assert reader.tasks(1) == ["task"]
            assert app.control.ping(timeout=0.01) == []
            assert app.control.purge() == 1
        kombu.pools.reset()

    operator = Operator(tmp_path / "access")
    credentials = operator.add("shop", "--admin 'shop.*'")
    async with lone_broker(tmp_path / "broker", credentials=operator.server) as broker:
        await trio.to_thread.run_sync(use, f"mqcluster://{broker.address}/shop?credentials={credentials}")


def test_purge_counts_and_drops_the_waiting_tasks(app):
    app.send_task("a")
    app.send_task("b", priority=9)
    assert app.control.purge() == 2
    with Reader(app) as reader:
        reader.assert_nothing_comes()


def test_a_message_that_is_not_kombus_becomes_a_dead_letter_and_the_queue_goes_on(app, mqcluster_broker):
    app.send_task("before")
    mqcluster_broker.client.send("celery.celery", "stray")
    app.send_task("after")
    with Reader(app) as reader:
        assert reader.tasks(2) == ["before", "after"]
    (letter,) = mqcluster_broker.client.admin.dead_letters("celery.celery")
    assert "not sent through Celery" in letter.error


@pytest.mark.parametrize(
    ("key", "matching", "others"),
    [
        ("#", ["", "a", "a.b"], []),
        ("worker.#", ["worker", "worker.a.b"], ["workers", "task.worker"]),
        ("*.b", ["a.b"], ["b", "a.a.b", "a.bb"]),
        ("a+.#.c", ["a+.c", "a+.x.y.c"], ["aa.c", "a+.c.d"]),
    ],
)
def test_a_topic_exchange_matches_as_amqp_does(key, matching, others):
    binding = Binding("queue", "exchange", "topic", key)
    assert [each for each in matching + others if binding.matches(each)] == matching


def test_every_queue_has_topics_of_its_own_with_legal_names():
    queues = ["a", "a|high", "a%7Chigh", "w@h.dq2", "naïve ~ café", "x" * 300, "x" * 301]
    topics = [topic for queue in queues for topic in Names("v" * 200).lanes(queue)]
    for topic in topics:
        check_name("topic", topic)
    assert len(set(topics)) == len(topics)


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("mqcluster://", Target(None, None, "celery")),
        ("mqcluster://a:1,b:2/shop?credentials=/run/u", Target("a:1,b:2", "/run/u", "shop")),
        ("mqcluster://[::1]:2;mqcluster://a:1", Target("[::1]:2,a:1", None, "celery")),
        ("mqcluster://a:1//;mqcluster://b:2//", Target("a:1,b:2", None, "celery")),
    ],
)
def test_the_url_names_servers_a_virtual_host_and_credentials(url, target):
    assert read_target(kombu.Connection(url)) == target


def test_a_password_in_the_url_is_refused_and_never_shown():
    connection = kombu.Connection("mqcluster://guest:secret@a:1")
    with pytest.raises(blocking.InvalidRequest, match="Take out the password"):
        connection.connect()
    assert "secret" not in connection.as_uri()
