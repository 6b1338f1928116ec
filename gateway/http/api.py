"""What the dashboard's pages ask for. Every answer is bounded, and comes from the user's own client."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import trio

from mqcluster.client.admin.admin import Admin
from mqcluster.client.admin.dead_letters import DeadLetter
from mqcluster.client.admin.lookup import MessageStory
from mqcluster.client.producer.transactions import TransactionInfo
from mqcluster.gateway.http.records import as_plain, story_as_plain
from mqcluster.gateway.http.tokens import Login
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.util.tasks import background

T = TypeVar("T", DeadLetter, MessageStory, TransactionInfo)

MAX_LISTED = 100
_MAX_SCANNED = 10_000
_MAX_SCANNED_BYTES = 16 * MIB
_SHOWN_BYTES = 64 * KIB
_GROUPS_IN_A_LIST = 6


class Call(NamedTuple):
    login: Login
    broker: str
    query: Mapping[str, str]
    admin: Admin

    def need(self, name: str) -> str:
        if name not in self.query:
            raise InvalidRequest(f"the request has no {name}. Add it to the query, as in ?{name}=VALUE.")
        return self.query[name]


async def _login(call: Call) -> Any:
    return {"user": call.login.user or None, "broker": call.broker}


async def _links(call: Call) -> Any:
    """The same login at the other brokers, for the page to move to."""
    return await call.admin._links_of_login(call.login.remaining_s(), call.login.id)


async def _overview(call: Call) -> Any:
    """A broker group that is down has an error in place of its summary, and the rest is still shown."""
    summaries: dict[str, Any] = {}
    finished = trio.Event()

    async def summarise() -> None:
        for name, summary in (await call.admin._summaries(call.query.get("filter", "")[:127])).items():
            summaries[name] = {"error": str(summary)} if isinstance(summary, Error) else as_plain(summary)
            await trio.lowlevel.checkpoint()
        finished.set()

    async with background() as nursery:
        nursery.start_soon(summarise)
        statuses, missing = await call.admin._status_and_missing()
        await finished.wait()
    holds = [status.held_by and status.held_by.explain() for status in statuses]
    groups = [as_plain(status) | {"held_by": hold} for status, hold in zip(statuses, holds, strict=True)]
    return {"groups": groups, "missing": missing, "summaries": summaries}


async def _topic(call: Call) -> Any:
    return as_plain(await call.admin.topic(call.need("name")))


async def _group(call: Call) -> Any:
    info = await call.admin.group(call.need("name"))
    feeds, queues = [], 0
    for feed in sorted(info.feeds, key=lambda feed: -feed.lag)[:MAX_LISTED]:
        feeds.append(as_plain(feed) | {"lag": feed.lag})
        await trio.lowlevel.checkpoint()
        if (queues := queues + len(feed.queues)) >= 10 * MAX_LISTED:
            break
    return as_plain(info._replace(feeds=())) | {"feeds": feeds, "more": len(feeds) < len(info.feeds)}


async def _timers(call: Call) -> Any:
    return as_plain(await call.admin.schedule_status())


async def _transactions(call: Call) -> Any:
    state = call.query.get("state")
    return await _first_rows(call.admin.transaction_pages(), lambda info: state in (None, info.state))


async def _dead_letters(call: Call) -> Any:
    return await _first_rows(call.admin.dead_letter_pages(call.need("group")))


async def _find(call: Call) -> Any:
    pages = call.admin.message_pages(call.need("topic"), call.need("key"), limit=MAX_LISTED + 1)
    return await _first_rows(pages, describe=partial(story_as_plain, most_groups=_GROUPS_IN_A_LIST))


async def _message(call: Call) -> Any:
    return story_as_plain(await call.admin.show_message(call.need("id")), MAX_LISTED, _SHOWN_BYTES)


async def _first_rows(
    pages: AsyncGenerator[list[T], None],
    wanted: Callable[[T], bool] = lambda row: True,
    describe: Callable[[T], Any] = as_plain,
) -> Any:
    """Whole messages pass through the broker's own memory, so only their descriptions are kept."""
    rows: list[Any] = []
    scanned = scanned_bytes = 0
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


async def _redrive(call: Call) -> Any:
    return {"count": await call.admin.redrive(call.need("group"), call.query.get("id"))}


Handlers = dict[str, Callable[[Call], Awaitable[Any]]]
READS: Handlers = {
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
ACTIONS: Handlers = {
    "redrive": _redrive,
    "commit": lambda call: call.admin.commit_transaction(call.need("id")),
    "rollback": lambda call: call.admin.rollback_transaction(call.need("id")),
    "resume": lambda call: call.admin.resume_transaction(call.need("id")),
}
