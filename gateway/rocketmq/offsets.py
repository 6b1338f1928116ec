"""A group's offsets, and a queue's."""

import math
from functools import partial

from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Ask, Result
from mqcluster.gateway.rocketmq.commits import Round
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.pulls import read_place
from mqcluster.gateway.rocketmq.upstream import Upstream
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.reports import TopicShare
from mqcluster.protocol.requests import Op


async def get_offset(caller: Caller, upstream: Upstream, request: Request) -> None:
    group, topic, queue = read_place(request)
    await upstream.commits.flush(group)
    # It waits out any outage, since some clients take an error for "no offset" and skip to the end.
    offset, young = await upstream.group.call(Op.GET_OFFSET, group, topic, queue, deadline=math.inf)
    if offset is None and not (young and request.fields.get("setZeroIfNotFound") != "false"):
        caller.refuse(request, Result.NOT_FOUND, f"group {group!r} has no offset in queue {queue} of {topic!r} yet.")
    else:
        caller.answer(request, {"offset": offset or 0})


async def set_offset(caller: Caller, upstream: Upstream, request: Request) -> None:
    round_ = upstream.commits.add(*read_place(request), request.natural("commitOffset"), only_forward=False)
    caller.spawn(partial(_confirm, round_), upstream, request)


async def _confirm(round_: Round, caller: Caller, upstream: Upstream, request: Request) -> None:
    await round_.done.wait()
    caller.answer(request) if round_.error is None else caller.fail(request, round_.error)


async def queue_offset(caller: Caller, upstream: Upstream, request: Request) -> None:
    """Answer with a queue's first offset, its end, or the first from a time on. A queue that is not there is empty."""
    topic, queue = request.text("topic"), request.natural("queueId")
    try:
        if request.code == Ask.OFFSET_AT:
            _, offsets = await upstream.read(Op.SEEK, topic, max(request.number("timestamp"), 0))
        else:
            share = TopicShare(*await upstream.read(Op.SHOW_TOPIC, topic))
            offsets = share.end_offsets if request.code == Ask.END_OFFSET else share.start_offsets
    except NotFound:
        offsets = ()
    offset = offsets[queue] if queue < len(offsets) else 0
    if request.code == Ask.OLDEST_TIME:
        (stored_ms,) = await upstream.read(Op.STORED_AT, topic, [(queue, offset)])
        caller.answer(request, {"timestamp": stored_ms or -1})
    else:
        caller.answer(request, {"offset": offset})
