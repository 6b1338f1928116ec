"""The calls under `/api/`, which the dashboard's pages make.

Every answer is bounded, and comes from a client with the user's own rights. Objects have the JSON forms that the
command line prints, except that a message has a preview of its body.
"""

import codecs
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, TypeVar

import trio

from mqcluster.client import json_forms
from mqcluster.client.admin.admin import Admin
from mqcluster.client.admin.dead_letters import DeadLetter
from mqcluster.client.admin.lookup import MessageStory
from mqcluster.client.json_forms import JsonObject
from mqcluster.client.producer.transactions import TransactionInfo
from mqcluster.gateway.http.tokens import Login
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.reports import FeedInfo, GroupStatus
from mqcluster.protocol.summary import Summary
from mqcluster.protocol.util.tasks import background

Row = TypeVar("Row", DeadLetter, MessageStory, TransactionInfo)

MAX_LISTED = 100
_MAX_LISTED_QUEUES = 1000
_MAX_SCANNED = 10_000
_MAX_SCANNED_BYTES = 16 * MIB
_MAX_FILTER_LENGTH = 127  # no name is longer
_BODY_BYTES_ALONE = 64 * KIB
_BODY_BYTES_IN_A_LIST = 300
_GROUPS_IN_A_LIST = 6


class Call(NamedTuple):
    """One request to the API: who makes it, at which broker and with what query, and their client."""

    login: Login
    broker: str
    query: Mapping[str, str]
    admin: Admin

    def required(self, name: str) -> str:
        if name not in self.query:
            raise InvalidRequest(f"the request has no {name}. Add it to the query, as in ?{name}=VALUE.")
        return self.query[name]


Handler = Callable[[Call], Awaitable[object]]


async def _login(call: Call) -> JsonObject:
    return {"user": call.login.user or None, "broker": call.broker}


async def _links(call: Call) -> Mapping[str, str]:
    """Return links to the same login at the other brokers, for the page to move to."""
    return await call.admin._links_of_login(call.login.remaining_s(), call.login.id)


async def _overview(call: Call) -> JsonObject:
    """A broker group that is down has an error in place of its summary, and the rest is still shown."""
    name_filter = call.query.get("filter", "")[:_MAX_FILTER_LENGTH]
    summaries: dict[str, JsonObject] = {}
    finished = trio.Event()

    async def summarise() -> None:
        for name, summary in (await call.admin._summaries(name_filter)).items():
            summaries[name] = {"error": str(summary)} if isinstance(summary, Error) else _summary_json(summary)
            await trio.lowlevel.checkpoint()
        finished.set()

    async with background() as nursery:
        nursery.start_soon(summarise)
        statuses, missing = await call.admin._status_and_missing()
        await finished.wait()
    return {"groups": [_status_json(status) for status in statuses], "missing": missing, "summaries": summaries}


def _status_json(status: GroupStatus) -> JsonObject:
    explanation = None if status.held_by is None else status.held_by.explain()
    return json_forms.broker_group_json(status) | {"hold_explanation": explanation}


def _summary_json(summary: Summary) -> JsonObject:
    return {
        "totals": summary.totals._asdict(),
        "age_ms": summary.age_ms,
        "topics": [row._asdict() for row in summary.topics],
        "subscriptions": [row._asdict() for row in summary.subscriptions],
        "dead": [row._asdict() for row in summary.dead],
    }


async def _topic(call: Call) -> JsonObject:
    return json_forms.topic_json(await call.admin.topic(call.required("name")))


async def _group(call: Call) -> JsonObject:
    """Show a consumer group, with those of its subscriptions that are furthest behind."""
    info = await call.admin.group(call.required("name"))
    shown: list[FeedInfo] = []
    queue_count = 0
    for subscription in sorted(info.feeds, key=lambda each: -each.lag)[:MAX_LISTED]:
        shown.append(subscription)
        queue_count += len(subscription.queues)
        if queue_count >= _MAX_LISTED_QUEUES:
            break
    await trio.lowlevel.checkpoint()
    return json_forms.consumer_group_json(info, shown) | {"more": len(shown) < len(info.feeds)}


async def _timers(call: Call) -> list[JsonObject]:
    return [json_forms.delay_level_json(lane) for lane in await call.admin.schedule_status()]


async def _transactions(call: Call) -> JsonObject:
    def describe(info: TransactionInfo) -> JsonObject:
        return json_forms.transaction_json(info, with_body=False) | _preview(info.message.body, _BODY_BYTES_IN_A_LIST)

    state = call.query.get("state")
    return await _first_rows(call.admin.transaction_pages(), describe, lambda info: state in (None, info.state))


async def _dead_letters(call: Call) -> JsonObject:
    def describe(letter: DeadLetter) -> JsonObject:
        preview = _preview(letter.message.body, _BODY_BYTES_IN_A_LIST)
        return json_forms.dead_letter_json(letter, with_body=False) | preview

    return await _first_rows(call.admin.dead_letter_pages(call.required("group")), describe)


async def _find(call: Call) -> JsonObject:
    pages = call.admin.message_pages(call.required("topic"), call.required("key"), limit=MAX_LISTED + 1)
    describe = partial(_trace_json, max_groups=_GROUPS_IN_A_LIST, body_bytes=_BODY_BYTES_IN_A_LIST)
    return await _first_rows(pages, describe)


async def _message(call: Call) -> JsonObject:
    trace = await call.admin.show_message(call.required("id"))
    return _trace_json(trace, max_groups=MAX_LISTED, body_bytes=_BODY_BYTES_ALONE)


def _trace_json(trace: MessageStory, max_groups: int, body_bytes: int) -> JsonObject:
    """The groups in which the message has failed most come first."""
    groups = tuple(sorted(trace.groups, key=lambda progress: -progress.failures)[:max_groups])
    fields = json_forms.trace_json(trace._replace(groups=groups), with_body=False)
    return fields | _preview(trace.message.body, body_bytes) | {"more": len(groups) < len(trace.groups)}


def _preview(body: bytes, limit_bytes: int) -> JsonObject:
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


async def _first_rows(
    pages: AsyncGenerator[list[Row], None],
    describe: Callable[[Row], JsonObject],
    wanted: Callable[[Row], bool] = lambda row: True,
) -> JsonObject:
    """Return the start of a listing. It passes through the broker's own memory, so no whole message is kept."""
    rows: list[JsonObject] = []
    scanned = 0
    scanned_bytes = 0
    async with aclosing(pages):
        async for page in pages:
            for row in filter(wanted, page):
                if len(rows) == MAX_LISTED:
                    return {"rows": rows, "more": True}
                rows.append(describe(row))
                await trio.lowlevel.checkpoint()
            scanned += len(page)
            scanned_bytes += sum(len(row.message.body) for row in page)
            if scanned > _MAX_SCANNED or scanned_bytes > _MAX_SCANNED_BYTES:
                return {"rows": rows, "more": True}
    return {"rows": rows, "more": False}


async def _redrive(call: Call) -> JsonObject:
    return {"count": await call.admin.redrive(call.required("group"), call.query.get("id"))}


# Called with GET.
READS: dict[str, Handler] = {
    "login": _login,
    "links": _links,
    "overview": _overview,
    "topic": _topic,
    "group": _group,
    "timers": _timers,
    "transactions": _transactions,
    "dead-letters": _dead_letters,
    "find": _find,
    "message": _message,
}
# Called with POST.
ACTIONS: dict[str, Handler] = {
    "redrive": _redrive,
    "commit": lambda call: call.admin.commit_transaction(call.required("id")),
    "rollback": lambda call: call.admin.rollback_transaction(call.required("id")),
    "resume": lambda call: call.admin.resume_transaction(call.required("id")),
}
