"""A group's offsets, and a queue's."""

import math
from functools import partial

from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.commits import OffsetBatch
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.pulls import read_group_queue
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.reports import TopicShare
from mqcluster.protocol.requests import Op


async def query_consumer_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group, topic, queue = read_group_queue(request)
    await native.commits.flush(group)
    # It waits out any outage, since some clients take an error for "no offset" and skip to the end.
    offset, young = await native.group.call(Op.GET_OFFSET, group, topic, queue, deadline=math.inf)
    if offset is None and not (young and request.fields.get("setZeroIfNotFound") != "false"):
        channel.refuse(
            request, ResponseCode.QUERY_NOT_FOUND, f"group {group!r} has no offset in queue {queue} of {topic!r} yet."
        )
    else:
        channel.respond(request, {"offset": offset or 0})


async def update_consumer_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    batch = native.commits.add(*read_group_queue(request), request.natural("commitOffset"), only_forward=False)
    channel.spawn(partial(_confirm, batch), native, request)


async def _confirm(batch: OffsetBatch, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    await batch.done.wait()
    channel.respond(request) if batch.error is None else channel.fail(request, batch.error)


async def queue_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Answer with a queue's first offset, its end, or the first from a time on. A queue that is not there is empty."""
    topic, queue = request.text("topic"), request.natural("queueId")
    try:
        if request.code == RequestCode.SEARCH_OFFSET_BY_TIMESTAMP:
            _, offsets = await native.read(Op.SEEK, topic, max(request.number("timestamp"), 0))
        else:
            share = TopicShare(*await native.read(Op.SHOW_TOPIC, topic))
            offsets = share.end_offsets if request.code == RequestCode.GET_MAX_OFFSET else share.start_offsets
    except NotFound:
        offsets = ()
    offset = offsets[queue] if queue < len(offsets) else 0
    if request.code == RequestCode.GET_EARLIEST_MSG_STORETIME:
        (stored_ms,) = await native.read(Op.STORED_AT, topic, [(queue, offset)])
        channel.respond(request, {"timestamp": stored_ms or -1})
    else:
        channel.respond(request, {"offset": offset})
