"""The calls about brokers, topics, consumer groups and quotas."""

import trio

from mqcluster.client import json_forms
from mqcluster.client.json_forms import JsonObject
from mqcluster.gateway.http.api.call import Call, cause_of, listing_json
from mqcluster.protocol.errors import Error
from mqcluster.protocol.reports import GroupStatus, Hold, UserQuota
from mqcluster.protocol.requests.groups import SubscriptionChoice
from mqcluster.protocol.requests.statistics import ListSubscriptionRows, ListTopicRows
from mqcluster.protocol.summary import Place, SubscriptionRow, TopicRow
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import background


def _topic_row_json(row: TopicRow) -> JsonObject:
    return row._asdict() | {"usage": None if row.usage is None else json_forms.usage_json(row.usage)}


async def overview(call: Call) -> JsonObject:
    """Describe the brokers, and give the totals of those that answer."""
    figures: JsonObject = {}
    finished = trio.Event()

    async def add_up() -> None:
        try:
            figures.update(await _totals_json(call))
        except Error as error:
            figures.update(totals=None, errors=[cause_of(str(error))], is_partial=True)
        finished.set()

    async with background() as nursery:
        nursery.start_soon(add_up)
        statuses, missing = await call.admin._status_and_missing()
        await finished.wait()
    totals = figures["totals"]
    now_ms = totals["counted_ms"] + totals["age_ms"] if totals else round(current_clock().wall() * 1000)
    return figures | {"groups": [_status_json(status) for status in statuses], "missing": missing, "now_ms": now_ms}


async def _totals_json(call: Call, topic: str | None = None, group: str | None = None) -> JsonObject:
    totals, silent = await call.admin._totals(topic, group)
    errors = [cause_of(text) for text in silent.values()]
    return {"totals": None if totals is None else totals._asdict(), "errors": errors, "is_partial": bool(silent)}


def _status_json(status: GroupStatus) -> JsonObject:
    return json_forms.broker_group_json(status) | {"hold_explanation": _explained(status.held_by)}


def _explained(hold: Hold | None) -> str | None:
    return None if hold is None else hold.explain()


async def topics(call: Call) -> JsonObject:
    request = ListTopicRows(call.name_filter, call.query.get("order", "name"))
    return await listing_json(await call.admin._rows(request, call.after(Place)), _topic_row_json)


async def groups(call: Call) -> JsonObject:
    return await _subscriptions_json(call, ListSubscriptionRows(call.name_filter, by_group=True))


async def with_dead_letters(call: Call) -> JsonObject:
    return await _subscriptions_json(call, ListSubscriptionRows(call.name_filter, only_with_dead_letters=True))


async def _subscriptions_json(call: Call, request: ListSubscriptionRows) -> JsonObject:
    return await listing_json(await call.admin._rows(request, call.after(Place)), SubscriptionRow._asdict)


async def topic(call: Call) -> JsonObject:
    """Show a topic, with its totals and a page of the subscriptions to it."""
    name = call.required("name")
    info = await call.admin.topic(name)
    fields = json_forms.topic_json(info)
    for share, share_fields in zip(info.shares, fields["broker_groups"], strict=True):
        share_fields["hold_explanation"] = _explained(share.usage.held_by)
    subscriptions = await _subscriptions_json(call, ListSubscriptionRows(topic=name))
    return fields | await _totals_json(call, topic=name) | {"subscriptions": subscriptions}


async def group(call: Call) -> JsonObject:
    """Show a consumer group's totals, a page of its subscriptions, and one in full: the chosen, or else the first."""
    name = call.required("name")
    subscriptions = await _subscriptions_json(call, ListSubscriptionRows(group=name))
    chosen = call.query if "topic" in call.query else next(iter(subscriptions["rows"]), {})
    only = SubscriptionChoice(chosen.get("topic") or "", chosen.get("broadcast") or "")
    broker_groups = await call.admin._groups()
    led = [brokers for brokers in broker_groups if brokers.leader is not None]
    info = await call.admin._group_among(led or broker_groups, name, only)
    return await _totals_json(call, group=name) | {
        "subscriptions": subscriptions,
        "max_retries": info.max_retries,
        "retry_delays_ms": info.retry_delays_ms,
        "chosen": next(iter(json_forms.consumer_group_json(info)["topics"]), None),
    }


async def quotas(call: Call) -> JsonObject:
    def describe(quota: UserQuota) -> JsonObject:
        return quota._asdict() | {"allowances": {each.name: each._asdict() for each in quota.allowances}}

    return await listing_json(await call.admin._quotas_after(call.after(dict[str, str]) or {}), describe)
