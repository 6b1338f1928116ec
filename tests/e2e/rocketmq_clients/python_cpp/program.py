"""Sends to a topic with Apache's C++-based Python client, then consumes it and prints each message as a line of JSON.

Usage: program.py NAME_SERVERS TOPIC COUNT [ACCESS_KEY SECRET]. It ends after COUNT messages.
"""

import json
import os
import queue
import sys

from rocketmq.client import ConsumeStatus, Message, Producer, PushConsumer, SendStatus

name_servers, topic, count, *keys = sys.argv[1:]
handled = queue.SimpleQueue()


def configured(client):
    client.set_namesrv_addr(name_servers)
    if keys:
        client.set_session_credentials(*keys, "ALIYUN")
    return client


def order(body, tag="paid", delay_level=0):
    message = Message(topic)
    message.set_body(body)
    message.set_tags(tag)
    message.set_keys("o-1")
    message.set_property("region", "eu")
    if delay_level:
        message.set_delay_time_level(delay_level)
    return message


def handle(message):
    if message.body == b"retried" and message.reconsume_times == 0:
        return ConsumeStatus.RECONSUME_LATER
    handled.put([part.decode() for part in (message.body, message.tags, message.keys, message.get_property("region"))])
    return ConsumeStatus.CONSUME_SUCCESS


producer = configured(Producer(topic, timeout=40_000))
producer.start()
for each in (
    order("sync"),
    order("retried"),
    order("squeeze me " * 1000),
    order("delayed", delay_level=1),
    order("filtered out", tag="created"),
):
    assert producer.send_sync(each).status == SendStatus.OK
producer.send_oneway(order("one-way"))

consumer = configured(PushConsumer(topic))
consumer.subscribe(topic, handle, "paid")
consumer.start()
for _ in range(int(count)):
    print(json.dumps(handled.get()), flush=True)
os._exit(0)  # its shutdown takes seconds
