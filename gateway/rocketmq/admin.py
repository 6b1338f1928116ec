"""What `mqadmin` asks of a broker."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.frames import Request, to_json
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.routes import READ_AND_WRITE
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, QueueProgress, TopicShare
from mqcluster.protocol.requests import Op


async def update_topic(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    if request.number("perm", READ_AND_WRITE) & READ_AND_WRITE != READ_AND_WRITE:
        raise InvalidRequest("a topic is always both read and written. Leave out -p, and limit users' rights instead.")
    topic, write, read = request.text("topic"), request.number("writeQueueNums"), request.number("readQueueNums")
    try:
        await native.admin.update_topic(topic, write_queues=write, read_queues=read, broker_group=native.group.name)
    except NotFound:
        await native.admin.create_topic(topic, write_queues=write, read_queues=read, broker_group=native.group.name)
    channel.respond(request)


async def topic_config(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    share = await _share(native, topic := request.text("topic"))
    counts = {"readQueueNums": share.read_queues, "writeQueueNums": share.write_queues}
    channel.respond_json(request, {"topicName": topic, "perm": READ_AND_WRITE, **counts})


async def topic_stats(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    share = await _share(native, topic := request.text("topic"))
    spans = zip(share.start_offsets, share.end_offsets, await _last_ms(native, topic, share.end_offsets), strict=True)
    rows = [{"minOffset": start, "maxOffset": end, "lastUpdateTimestamp": last_ms} for start, end, last_ms in spans]
    channel.respond(request, body=_offset_table(native, {topic: rows}))


async def consume_stats(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    try:
        feeds = ConsumerGroupInfo(*await native.read(Op.SHOW_GROUP, request.text("consumerGroup"))).feeds
    except NotFound:
        feeds = ()
    table = {}
    for feed in map(FeedInfo._make, feeds):
        if not feed.broadcast and request.fields.get("topic") in (None, "", feed.topic):
            offsets = [QueueProgress(*queue).offset for queue in feed.queues]
            ends, times_ms = (
                (await _share(native, feed.topic)).end_offsets,
                await _last_ms(native, feed.topic, offsets),
            )
            table[feed.topic] = [
                {"brokerOffset": end, "consumerOffset": offset, "pullOffset": offset, "lastTimestamp": last_ms}
                for offset, end, last_ms in zip(offsets, ends, times_ms, strict=False)
            ]
    channel.respond(request, body=_offset_table(native, table))


async def topic_consumers(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    topic, groups = request.text("topic"), await native.admin.groups()
    channel.respond_json(request, {"groupList": [g.name for g in groups if any(f.topic == topic for f in g.feeds)]})


async def runtime_info(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """The gateway keeps no rates and has no thread pools, but `clusterList` needs a value for each."""
    zeros = ["putTps", "getTransferredTps", "getTransferedTps", "pageCacheLockTimeMills"]
    zeros += [f"{kind}ThreadPoolQueue{what}" for kind in ("send", "pull") for what in ("Size", "HeadWaitTimeMills")]
    leader = native.group.leader
    table = {"brokerVersionDesc": f"mqcluster-{version('mqcluster')}"}
    table["brokerActive"] = to_json(leader is not None and leader.address == native.server)
    channel.respond_json(request, {"table": dict.fromkeys(zeros, "0") | table})


async def _share(native: NativeClient, topic: str) -> TopicShare:
    return TopicShare(*await native.read(Op.SHOW_TOPIC, topic))


async def _last_ms(native: NativeClient, topic: str, offsets: Iterable[int]) -> list[int]:
    """Return when the message before each queue's offset was stored, or 0."""
    places = list(enumerate(offsets))
    times_ms = await native.read(Op.STORED_AT, topic, [(queue, max(offset - 1, 0)) for queue, offset in places])
    return [time_ms if offset else 0 for (_, offset), time_ms in zip(places, times_ms, strict=True)]


def _offset_table(native: NativeClient, table: dict[str, list[dict[str, Any]]]) -> bytes:
    """This is not JSON: its keys are objects."""
    entries = [
        to_json({"brokerName": native.group.name, "queueId": queue, "topic": topic}) + ":" + to_json(row)
        for topic, rows in table.items()
        for queue, row in enumerate(rows)
    ]
    return ('{"offsetTable":{' + ",".join(entries) + "}}").encode()
