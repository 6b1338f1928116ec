"""One request to the API, and the form in which every list is answered."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import trio

from mqcluster.client.admin.admin import Admin
from mqcluster.client.admin.figures import Listing
from mqcluster.client.client import Client
from mqcluster.client.json_forms import JsonObject
from mqcluster.gateway.http.tokens import Login
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.requests.groups import SubscriptionChoice

T = TypeVar("T")

_MAX_FILTER_LENGTH = 127  # no name is longer
_OUTCOME = re.compile(
    r"^((nothing was done|the request may or may not have taken effect), since )?"
    r"(the deadline passed(, and nothing was done)?: )?"
)


class Call(NamedTuple):
    """Who makes the request, at which broker and with what query, and their client."""

    login: Login
    broker: str
    query: Mapping[str, str]
    client: Client

    @property
    def admin(self) -> Admin:
        return self.client.admin

    @property
    def name_filter(self) -> str:
        return self.query.get("filter", "")[:_MAX_FILTER_LENGTH]

    @property
    def subscriptions(self) -> SubscriptionChoice:
        return SubscriptionChoice(self.query.get("topic"), self.query.get("broadcast"))

    def required(self, name: str) -> str:
        if name not in self.query:
            raise InvalidRequest(f"the request has no {name}. Add it to the query, as in ?{name}=VALUE.")
        return self.query[name]

    def after(self, cursor_type: type[T]) -> T | None:
        """Return the cursor that `listing_json` gave with the page before."""
        try:
            return msgspec.json.decode(self.query["after"], type=cursor_type) if "after" in self.query else None
        except msgspec.DecodeError:
            raise InvalidRequest("the address names no page of this list. Go to its first page.") from None


Handler = Callable[[Call], Awaitable[object]]


async def listing_json(listing: Listing[T, Any], describe: Callable[[T], JsonObject]) -> JsonObject:
    rows = []
    for row in listing.rows:
        rows.append(describe(row))
        await trio.lowlevel.checkpoint()
    cursor = None if listing.next is None else msgspec.json.encode(listing.next).decode()
    return {"rows": rows, "next": cursor, "is_partial": bool(listing.silent)}


def cause_of(error_text: str) -> str:
    """Leave out what became of the request. The page words that itself, and only for an action."""
    return _OUTCOME.sub("", error_text)
