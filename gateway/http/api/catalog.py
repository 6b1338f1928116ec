"""Every call, by its name. Those about the login and those that act are short enough to stand here."""

from mqcluster.client.json_forms import JsonObject
from mqcluster.gateway.http.api import figures, messages
from mqcluster.gateway.http.api.call import Call, Handler


async def _login(call: Call) -> JsonObject:
    return {"user": call.login.user or None, "broker": call.broker}


async def _links(call: Call) -> JsonObject:
    """Return links to the same login at each broker, for the page to move to, unless it has this version of them."""
    version = call.admin._links_version()
    if version == call.query.get("version"):
        return {"version": version, "links": None}
    return {"version": version, "links": await call.admin._links_of_login(call.login.remaining_s(), call.login.id)}


async def _redrive(call: Call) -> JsonObject:
    topic, broadcast = call.subscriptions
    count = await call.admin.redrive(call.required("group"), call.query.get("id"), topic=topic, broadcast=broadcast)
    return {"count": count}


# Called with GET.
READS: dict[str, Handler] = {
    "login": _login,
    "links": _links,
    "overview": figures.overview,
    "topics": figures.topics,
    "topic": figures.topic,
    "groups": figures.groups,
    "group": figures.group,
    "with-dead-letters": figures.with_dead_letters,
    "quotas": figures.quotas,
    "newest": messages.newest,
    "held": messages.held,
    "waiting": messages.waiting,
    "lanes": messages.lanes,
    "schedules": messages.schedules,
    "transactions": messages.transactions,
    "dead-letters": messages.dead_letters,
    "count-dead-letters": messages.count_dead_letters,
    "find": messages.find,
    "message": messages.message,
}
# Called with POST.
ACTIONS: dict[str, Handler] = {
    "redrive": _redrive,
    "commit": lambda call: call.admin.commit_transaction(call.required("id")),
    "rollback": lambda call: call.admin.rollback_transaction(call.required("id")),
    "resume": lambda call: call.admin.resume_transaction(call.required("id")),
    "cancel": lambda call: call.client.cancel(call.required("id")),
    "remove-schedule": lambda call: call.admin.remove_schedule(call.required("name")),
}
