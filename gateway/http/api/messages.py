"""The calls that list messages, and the one that shows a single message."""

import codecs
from contextlib import suppress

from mqcluster.client import json_forms
from mqcluster.client.admin.browsing import Positions
from mqcluster.client.admin.dead_letters import DeadLetter
from mqcluster.client.admin.lookup import MessageStory
from mqcluster.client.admin.schedules import ScheduleInfo
from mqcluster.client.json_forms import JsonObject
from mqcluster.client.message import Message
from mqcluster.client.producer.transactions import TransactionInfo
from mqcluster.gateway.http.api.call import Call, listing_json
from mqcluster.protocol.errors import AccessDenied, Unavailable
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.reports import HeldMessage
from mqcluster.protocol.schema import UInt63
from mqcluster.protocol.summary import ROWS_PER_PAGE

_BODY_BYTES_ALONE = 64 * KIB
_BODY_BYTES_IN_A_LIST = 300
_GROUPS_IN_A_LIST = 6


def _positions(call: Call) -> Positions:
    return call.after(dict[str, tuple[UInt63, UInt63]]) or {}


async def newest(call: Call) -> JsonObject:
    return await listing_json(await call.admin._newest_messages(call.required("topic"), _positions(call)), _listed_json)


def _listed_json(message: Message) -> JsonObject:
    return json_forms.message_json(message, with_body=False) | _preview(message.body)


async def held(call: Call) -> JsonObject:
    return await listing_json(
        await call.admin._held_after(call.required("group"), _positions(call)), HeldMessage._asdict
    )


async def waiting(call: Call) -> JsonObject:
    """List the delayed messages, with the lanes' counts if those can be had whole and the user may see them.

    The counts are of every topic, so one topic's list has none.
    """
    topic = call.query.get("topic")
    listing = await call.admin._delayed_after(topic, _positions(call))
    counts = None
    if topic is None and not listing.silent:
        with suppress(AccessDenied, Unavailable):
            counts = await lanes(call)
    return await listing_json(listing, _listed_json) | {"lanes": counts}


async def lanes(call: Call) -> list[JsonObject]:
    return [json_forms.delay_level_json(lane) for lane in await call.admin.schedule_status()]


async def schedules(call: Call) -> JsonObject:
    def describe(info: ScheduleInfo) -> JsonObject:
        return json_forms.schedule_json(info._replace(body=b"")) | _preview(info.body)

    return await listing_json(await call.admin._schedules_after(call.after(dict[str, str]) or {}), describe)


async def transactions(call: Call) -> JsonObject:
    def describe(info: TransactionInfo) -> JsonObject:
        return json_forms.transaction_json(info, with_body=False) | _preview(info.message.body)

    return await listing_json(await call.admin._transactions_after(call.query.get("state"), _positions(call)), describe)


async def dead_letters(call: Call) -> JsonObject:
    def describe(letter: DeadLetter) -> JsonObject:
        return json_forms.dead_letter_json(letter, with_body=False) | _preview(letter.message.body)

    listing = await call.admin._dead_letters_after(call.required("group"), call.subscriptions, _positions(call))
    return await listing_json(listing, describe)


async def count_dead_letters(call: Call) -> JsonObject:
    """Count those that a redrive would take. Unlike the statistics, this is never old and never partial."""
    admin = call.admin
    info = await admin._group_among(await admin._groups_with_missing(), call.required("group"), call.subscriptions)
    return {"count": sum(subscription.dead_letters for subscription in info.feeds)}


async def find(call: Call) -> JsonObject:
    def describe(trace: MessageStory) -> JsonObject:
        return _trace_json(trace, slice(0, _GROUPS_IN_A_LIST)) | _preview(trace.message.body)

    listing = await call.admin._newest_with_key(call.required("topic"), call.required("key"), _positions(call))
    return await listing_json(listing, describe)


async def message(call: Call) -> JsonObject:
    """Show a message, with a page of the groups that read it."""
    trace = await call.admin.show_message(call.required("id"))
    start = max(0, call.after(int) or 0)
    end = start + ROWS_PER_PAGE
    cursor = str(end) if end < len(trace.groups) else None
    return _trace_json(trace, slice(start, end)) | _preview(trace.message.body, _BODY_BYTES_ALONE) | {"next": cursor}


def _trace_json(trace: MessageStory, shown_groups: slice) -> JsonObject:
    """The groups in which the message has failed most come first."""
    groups = tuple(sorted(trace.groups, key=lambda progress: -progress.failures)[shown_groups])
    return json_forms.trace_json(trace._replace(groups=groups), with_body=False) | {"group_count": len(trace.groups)}


def _preview(body: bytes, limit_bytes: int = _BODY_BYTES_IN_A_LIST) -> JsonObject:
    """Return the start of a body as text, or in hexadecimal if it is not UTF-8."""
    start = body[:limit_bytes]
    is_truncated = len(body) > limit_bytes
    size = {"truncated": is_truncated, "size_bytes": len(body)}
    try:
        # The incremental decoder leaves out a last character that the limit has split.
        text = codecs.getincrementaldecoder("utf-8")().decode(start, final=not is_truncated)
    except UnicodeDecodeError:
        return {"body": start.hex(" "), "binary": True, **size}
    return {"body": text, "binary": False, **size}
