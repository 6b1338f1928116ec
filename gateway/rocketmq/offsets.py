"""The requests for a consumer group's offsets, and for a queue's own."""

import math
from functools import partial

from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.commits import OffsetBatch
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.pulls import read_group_queue
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.requests.fetch import QueueOffset, Seek
from mqcluster.protocol.requests.rocketmq import GetOffset, GetStoredTimes
from mqcluster.protocol.requests.topics import ShowTopic


async def query_consumer_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group, topic, queue = read_group_queue(request)
    await native.commits.flush(group)
    # It waits out any outage, since some clients take an error for "no offset" and skip to the end.
    stored = await native.group.call(GetOffset(group, topic, queue), deadline=math.inf)
    starts_at_zero = stored.queue_is_young and request.fields.get("setZeroIfNotFound") != "false"
    if stored.offset is None and not starts_at_zero:
        channel.refuse(
            request, ResponseCode.QUERY_NOT_FOUND, f"group {group!r} has no offset in queue {queue} of {topic!r} yet."
        )
    else:
        channel.respond(request, {"offset": stored.offset or 0})


async def update_consumer_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Only a pull consumer can seek. A push consumer's lower offset is an old one, from before the queue moved."""
    place = read_group_queue(request)
    registration = channel.consumers.get(place.group)
    is_pushed = registration is not None and registration.pushed
    batch = native.commits.add(*place, request.natural("commitOffset"), only_forward=is_pushed)
    channel.spawn(partial(_confirm, batch), native, request)


async def _confirm(batch: OffsetBatch, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    await batch.done.wait()
    if batch.error is None:
        channel.respond(request)
    else:
        channel.fail(request, batch.error)


async def queue_offset(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Answer with a queue's first offset, its end, or the first from a time on. A queue that is not there is empty."""
    topic = request.text("topic")
    queue = request.natural("queueId")
    try:
        if request.code == RequestCode.SEARCH_OFFSET_BY_TIMESTAMP:
            offsets = (await native.call(Seek(topic, max(request.number("timestamp"), 0)))).offsets
        else:
            share = await native.call(ShowTopic(topic))
            offsets = share.end_offsets if request.code == RequestCode.GET_MAX_OFFSET else share.start_offsets
    except NotFound:
        offsets = ()
    offset = offsets[queue] if queue < len(offsets) else 0
    if request.code == RequestCode.GET_EARLIEST_MSG_STORETIME:
        (stored_ms,) = (await native.call(GetStoredTimes(topic, (QueueOffset(queue, offset),)))).rows
        channel.respond(request, {"timestamp": stored_ms or -1})
    else:
        channel.respond(request, {"offset": offset})
