"""Makes the calls of RocketMQ's Python client that lines on stdin ask for. `clients.py` describes the lines."""

import sys
import time
from queue import SimpleQueue
from urllib.parse import parse_qsl, urlencode

import rocketmq
from rocketmq.grpc_protocol import FilterType, TransactionResolution

CONFIGURATION = rocketmq.ClientConfiguration(sys.argv[1], rocketmq.Credentials(), request_timeout=20)
producers, consumers, received, pushed = {}, {}, {}, {}


def say(kind, **fields):
    print(">", kind, urlencode(fields), flush=True)


def show(message):
    say(
        "message",
        id=message.message_id,
        body=message.body.decode(),
        tag=message.tag or "",
        keys=" ".join(message.keys),
        order=message.message_group or "",
        amount=message.properties.get("amount", ""),
        attempt=message.delivery_attempt,
    )


class Checker(rocketmq.TransactionChecker):
    def check(self, message):
        return TransactionResolution.COMMIT if message.body.endswith(b"commit") else TransactionResolution.ROLLBACK


class Listener(rocketmq.MessageListener):
    def __init__(self, seen):
        self.seen = seen

    def consume(self, message):
        self.seen.put(message)
        fails = sum(each == message.message_id for each in attempts) < int(message.properties.get("failures", 0))
        attempts.append(message.message_id)
        return rocketmq.ConsumeResult.FAILURE if fails else rocketmq.ConsumeResult.SUCCESS


attempts = []


def start_producer(topic):
    producers[topic] = rocketmq.Producer(CONFIGURATION, [topic], Checker())
    producers[topic].startup()


def send(topic, body, tag="", key="", order="", due_s="", transaction="", **properties):
    message = rocketmq.Message()
    message.topic, message.body = topic, body.encode()
    if tag:
        message.tag = tag
    if key:
        message.keys = key
    if order:
        message.message_group = order
    if due_s:
        message.delivery_timestamp = int(due_s)
    for name, value in properties.items():
        message.add_property(name, value)
    begun = producers[topic].begin_transaction() if transaction else None
    receipt = producers[topic].send(message, begun)
    if transaction in ("commit", "rollback"):
        getattr(begun, transaction)()
    return {"id": receipt.message_id, "handle": receipt.recall_handle or ""}


def recall(topic, handle):
    return {"id": producers[topic].recall_message(topic, handle)}


def subscription(topic, tags="*", sql=""):
    return {topic: rocketmq.FilterExpression(sql, FilterType.SQL) if sql else rocketmq.FilterExpression(tags)}


def start_simple(group, **options):
    consumers[group] = rocketmq.SimpleConsumer(CONFIGURATION, group, subscription(**options), await_duration=5)
    consumers[group].startup()


def start_push(group, **options):
    pushed[group] = SimpleQueue()
    consumers[group] = rocketmq.PushConsumer(CONFIGURATION, group, Listener(pushed[group]), subscription(**options))
    consumers[group].startup()


def receive(group, invisible_s):
    for message in consumers[group].receive(16, int(invisible_s)) or ():
        received[group, message.message_id] = message
        show(message)


def ack(group, id):
    consumers[group].ack(received[group, id])


def hide(group, id, invisible_s):
    consumers[group].change_invisible_duration(received[group, id], int(invisible_s))


def take_pushed(group):
    time.sleep(0.05)
    while not pushed[group].empty():
        show(pushed[group].get())


for line in sys.stdin:
    name, _, query = line.strip().partition(" ")
    try:
        say("ok", **globals()[name](**dict(parse_qsl(query))) or {})
    except Exception as error:  # noqa: BLE001 - the test judges it
        say("error", text=repr(error))
