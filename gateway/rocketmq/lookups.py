"""Looking messages up by key and by id."""

from collections import deque
from contextlib import aclosing

from mqcluster.client.message import Message
from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Result
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.records import native_id, pack_record
from mqcluster.gateway.rocketmq.upstream import Upstream
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.traces import STORED
from mqcluster.protocol.util.times import from_epoch_ms

_MOST_MESSAGES = 64
_ANSWER_BYTES = 8 * MIB
_LATEST_MS = 2**45


async def message_at(upstream: Upstream, position: int) -> Message:
    return (await upstream.admin.show_message(await upstream.message_id(position))).message


async def find_by_id(caller: Caller, upstream: Upstream, request: Request) -> None:
    try:
        message = await message_at(upstream, request.natural("offset"))
    except NotFound as error:
        caller.refuse(request, Result.NOT_FOUND, str(error))
    else:
        caller.answer(request, body=_record(caller, message))


async def find_by_key(caller: Caller, upstream: Upstream, request: Request) -> None:
    """A client asks under every broker name of a route, and joins the answers. So the standby finds nothing."""
    is_standby = [g.broker for g in (await upstream.directory.gateways(upstream.group))[1:2]] == [upstream.server]
    records = () if is_standby else await _newest(caller, upstream, request)
    if records:
        caller.answer(request, {"indexLastUpdateTimestamp": 0, "indexLastUpdatePhyoffset": 0}, b"".join(records))
    else:
        caller.refuse(request, Result.NOT_FOUND, "no message has that key here.")


async def _newest(caller: Caller, upstream: Upstream, request: Request) -> deque[bytes]:
    topic, key, group = request.text("topic"), request.text("key"), upstream.group
    since_ms, until_ms = request.number("beginTimestamp", 0), request.number("endTimestamp", _LATEST_MS)
    records: deque[bytes] = deque(maxlen=min(max(request.number("maxNum"), 1), _MOST_MESSAGES))
    if request.fields.get("_UNIQUE_KEY_QUERY") == "true":
        since_ms = 0  # the client guesses this from the id
        if (message_id := native_id(group.id, key)) is not None:
            return deque([_record(caller, (await upstream.admin.show_message(message_id)).message)])
    since = from_epoch_ms(min(max(since_ms, 0), _LATEST_MS))
    async with aclosing(upstream.admin.message_pages(topic, key, since=since)) as pages:
        async for page in pages:
            for message, state, *_ in page:
                if state == STORED and message.broker_group == group.name and message.batch.stored_ms <= until_ms:
                    records.append(_record(caller, message))
            while sum(map(len, records)) > _ANSWER_BYTES:
                records.popleft()
    return records


def _record(caller: Caller, message: Message) -> bytes:
    return pack_record(message, message.offset, caller.host)
