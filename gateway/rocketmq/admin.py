"""What `mqadmin` asks of a broker."""

from collections.abc import Sequence
from importlib.metadata import version

from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.frames import Request, to_json
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.routes import READ_AND_WRITE
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.requests.fetch import QueueOffset
from mqcluster.protocol.requests.rocketmq import GetStoredTimes
from mqcluster.protocol.requests.topics import ShowTopic


async def update_topic(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    if request.number("perm", READ_AND_WRITE) & READ_AND_WRITE != READ_AND_WRITE:
        raise InvalidRequest("a topic is always both read and written. Leave out -p, and limit users' rights instead.")
    topic = request.text("topic")
    write = request.number("writeQueueNums")
    read = request.number("readQueueNums")
    try:
        await native.admin.update_topic(topic, write_queues=write, read_queues=read, broker_group=native.group.name)
    except NotFound:
        await native.admin.create_topic(topic, write_queues=write, read_queues=read, broker_group=native.group.name)
    channel.respond(request)


async def topic_config(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    topic = request.text("topic")
    share = await native.call(ShowTopic(topic))
    counts = {"readQueueNums": share.read_queues, "writeQueueNums": share.write_queues}
    channel.respond_json(request, {"topicName": topic, "perm": READ_AND_WRITE, **counts})


async def topic_stats(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    topic = request.text("topic")
    share = await native.call(ShowTopic(topic))
    times_ms = await _last_stored_ms(native, topic, share.end_offsets)
    rows = [
        {"minOffset": start, "maxOffset": end, "lastUpdateTimestamp": last_ms}
        for start, end, last_ms in zip(share.start_offsets, share.end_offsets, times_ms, strict=True)
    ]
    channel.respond(request, body=_offset_table(native, {topic: rows}))


async def consume_stats(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    try:
        subscriptions = (await native.admin.group(request.text("consumerGroup"))).feeds
    except NotFound:
        subscriptions = ()
    table = {}
    for subscription in subscriptions:
        topic = subscription.topic
        if subscription.broadcast or request.fields.get("topic") not in (None, "", topic):
            continue
        offsets = [queue.offset for queue in subscription.queues]
        share = await native.call(ShowTopic(topic))
        times_ms = await _last_stored_ms(native, topic, offsets)
        table[topic] = [
            {"brokerOffset": end, "consumerOffset": offset, "pullOffset": offset, "lastTimestamp": last_ms}
            for offset, end, last_ms in zip(offsets, share.end_offsets, times_ms, strict=False)
        ]
    channel.respond(request, body=_offset_table(native, table))


async def topic_consumers(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    topic = request.text("topic")
    groups = await native.admin.groups()
    names = [group.name for group in groups if any(subscription.topic == topic for subscription in group.feeds)]
    channel.respond_json(request, {"groupList": names})


async def runtime_info(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """The gateway keeps no rates and has no thread pools, but `clusterList` needs a value for each."""
    zeros = ["putTps", "getTransferredTps", "getTransferedTps", "pageCacheLockTimeMills"]
    zeros += [f"{kind}ThreadPoolQueue{what}" for kind in ("send", "pull") for what in ("Size", "HeadWaitTimeMills")]
    leader = native.group.leader
    table = {"brokerVersionDesc": f"mqcluster-{version('mqcluster')}"}
    table["brokerActive"] = to_json(leader is not None and leader.address == native.server)
    channel.respond_json(request, {"table": dict.fromkeys(zeros, "0") | table})


async def _last_stored_ms(native: NativeClient, topic: str, offsets: Sequence[int]) -> list[int]:
    """Given an offset for each queue, return when the message before it was stored, or 0."""
    places = tuple(QueueOffset(queue, max(offset - 1, 0)) for queue, offset in enumerate(offsets))
    times_ms = (await native.call(GetStoredTimes(topic, places))).rows
    return [time_ms if offset else 0 for offset, time_ms in zip(offsets, times_ms, strict=True)]


def _offset_table(native: NativeClient, table: dict[str, list[dict[str, int]]]) -> bytes:
    """Write a table whose keys are `MessageQueue` objects, as RocketMQ's fastjson does. That is not valid JSON."""
    entries = [
        to_json({"brokerName": native.group.name, "queueId": queue, "topic": topic}) + ":" + to_json(row)
        for topic, rows in table.items()
        for queue, row in enumerate(rows)
    ]
    return ('{"offsetTable":{' + ",".join(entries) + "}}").encode()
