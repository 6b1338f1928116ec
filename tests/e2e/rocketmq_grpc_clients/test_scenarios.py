"""Each feature, through each client."""

import math
import time

import pytest
import trio
from e2e.rocketmq_clients.targets import REAL
from e2e.rocketmq_grpc_clients.clients import CallFailed
from support import until

LONG_S = 600


def start(target, driver, name, consumer, kind="NORMAL", **subscription):
    target.prepare(name, kind)
    driver.persist("start_producer", topic=name)
    driver.persist(f"start_{consumer}", group=name, topic=name, **subscription)


def receive(driver, name, count, invisible_s=LONG_S):
    return driver.gather("receive", lambda got: len(got) >= count, group=name, invisible_s=invisible_s)


def pushed(driver, name, *bodies):
    """Return all that the listener has been given, once that includes these."""
    return driver.gather("take_pushed", lambda got: set(bodies) <= set(bodies_of(got)), group=name)


def bodies_of(messages):
    return [message.body for message in messages]


def test_a_message_arrives_whole_if_it_has_the_tag(target, driver, name):
    start(target, driver, name, "simple", tags="paid || refunded")
    driver.call("send", topic=name, body="not wanted", tag="placed")
    sent = driver.call("send", topic=name, body="café ☕", tag="paid", key="o-42", amount=7)
    (message,) = receive(driver, name, 1)
    wanted = {"id": sent.id, "body": "café ☕", "tag": "paid", "keys": "o-42", "order": "", "amount": "7"}
    assert vars(message) == wanted | {"attempt": "1"}
    driver.call("ack", group=name, id=message.id)


def test_invisible_times_run_out_and_can_be_changed(target, driver, name):
    start(target, driver, name, "simple")
    for body in ("extended", "dropped"):
        driver.call("send", topic=name, body=body)
    first = {message.body: message for message in receive(driver, name, 2)}
    driver.call("hide", group=name, id=first["extended"].id, invisible_s=2 * LONG_S)
    driver.call("hide", group=name, id=first["dropped"].id, invisible_s=target.short_invisible_s)
    (again,) = receive(driver, name, 1, target.short_invisible_s)
    assert (again.body, again.attempt) == ("dropped", "2")
    (again,) = receive(driver, name, 1)
    assert (again.body, again.attempt) == ("dropped", "3")
    driver.call("ack", group=name, id=first["extended"].id)


def test_a_listener_gets_retries_and_then_dead_letters_through_an_sql_filter(target, driver, name):
    start(target, driver, name, "push", sql="amount > 10L")
    driver.call("send", topic=name, body="too small", amount=10)
    driver.call("send", topic=name, body="fails once", amount=11, failures=1)
    driver.call("send", topic=name, body="always fails", amount=12, failures=99)
    got = driver.gather("take_pushed", lambda got: len(got) >= 5, group=name)
    assert sorted((message.body, message.attempt) for message in got) == [
        *(("always fails", attempt) for attempt in "123"),
        *(("fails once", attempt) for attempt in "12"),
    ]
    trio.run(until, lambda: target.dead_letters(name) == 1)


def test_a_message_group_stays_in_order_through_failures(target, driver, name):
    if REAL and driver.language == "go":
        pytest.skip("RocketMQ leaves the order to the client, and Go's 5.1.4 goes on while a failed message waits")
    start(target, driver, name, "push", "FIFO")
    for number in range(5):
        for order in "ab":
            driver.call("send", topic=name, body=f"{order}{number}", order=order, failures=int(number == 1))
    got = pushed(driver, name, "a4", "b4")
    for order in "ab":
        assert [message.body[1] for message in got if message.order == order] == list("011234")


def test_a_timer_is_not_early_and_a_recalled_one_never_comes(target, driver, name):
    start(target, driver, name, "push", "DELAY")
    far = driver.call("send", topic=name, body="recalled", due_s=math.ceil(time.time()) + LONG_S)
    assert driver.call("recall", topic=name, handle=far.handle).id == far.id
    due_s = math.ceil(time.time()) + 1
    driver.call("send", topic=name, body="due", due_s=due_s)
    assert bodies_of(pushed(driver, name, "due")) == ["due"]
    assert time.time() >= due_s - (1 if REAL else 0)  # RocketMQ's timers are exact to a second
    if not REAL:
        assert target.client.admin.delayed_messages(name) == []


def test_only_committed_transactions_come_whoever_decides(target, driver, name):
    start(target, driver, name, "push", "TRANSACTION")
    driver.call("send", topic=name, body="rolled back", transaction="rollback")
    driver.call("send", topic=name, body="the checker says rollback", transaction="open")
    driver.call("send", topic=name, body="committed", transaction="commit")
    driver.call("send", topic=name, body="the checker says commit", transaction="open")
    wanted = ["committed", "the checker says commit"]
    assert sorted(bodies_of(pushed(driver, name, *wanted))) == wanted


def test_a_second_acknowledgement_is_refused(target, driver, name):
    if REAL:
        pytest.skip("RocketMQ takes any number of acknowledgements of one receipt")
    start(target, driver, name, "simple")
    driver.call("send", topic=name, body="once")
    (message,) = receive(driver, name, 1)
    driver.call("ack", group=name, id=message.id)
    assert target.client.admin.group(name).lag == 0
    with pytest.raises(CallFailed, match="no longer has this message"):
        driver.call("hide", group=name, id=message.id, invisible_s=LONG_S)


def test_everything_goes_on_through_killed_leaders(target, driver, name):
    kinds = {kind: f"{name}_{kind}" for kind in ("FIFO", "DELAY", "TRANSACTION")}
    for kind, topic in kinds.items():
        start(target, driver, topic, "push", kind)
    start(target, driver, name, "simple")
    for body in ("acknowledged", "in hand"):
        driver.call("send", topic=name, body=body)
    before = {message.body: message for message in receive(driver, name, 2, 3 * target.short_invisible_s + 10)}
    driver.call("ack", group=name, id=before["acknowledged"].id)
    for number in range(3):
        driver.call("send", topic=kinds["FIFO"], body=str(number), order="a")
    driver.call("send", topic=kinds["DELAY"], body="timer", due_s=math.ceil(time.time()) + 2)
    far = driver.call("send", topic=kinds["DELAY"], body="recalled", due_s=math.ceil(time.time()) + LONG_S)
    driver.call("send", topic=kinds["TRANSACTION"], body="left open, to commit", transaction="open")

    target.kill_leader()

    driver.persist("start_producer", topic=kinds["TRANSACTION"])  # Python's opens its stream again only after 5 minutes
    driver.persist("recall", topic=kinds["DELAY"], handle=far.handle)
    driver.persist("send", topic=kinds["FIFO"], body="3", order="a")
    driver.persist("send", topic=name, body="after")
    assert sorted(bodies_of(receive(driver, name, 2))) == ["after", "in hand"]
    assert list(dict.fromkeys(bodies_of(pushed(driver, kinds["FIFO"], "3")))) == list("0123")
    pushed(driver, kinds["DELAY"], "timer")
    pushed(driver, kinds["TRANSACTION"], "left open, to commit")
    if not REAL:  # a listener may get a message again if its broker dies, but each was stored once
        assert [target.client.admin.topic(topic).messages for topic in kinds.values()] == [4, 1, 1]
