"""The JSON form of each thing that the client reports. The command line prints these, and the dashboard reads them.

They are part of the command line's manual, so a form may gain a field but never lose one.
"""

import json
import re
from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from json.encoder import encode_basestring as quote
from operator import attrgetter
from typing import Any

from mqcluster.client.admin.dead_letters import DeadLetter
from mqcluster.client.admin.lookup import GroupProgress, MessageStory
from mqcluster.client.admin.schedules import ScheduleInfo
from mqcluster.client.message import Message
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.transactions import TransactionInfo
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, GroupStatus, LaneStatus, TopicInfo, TopicUsage
from mqcluster.protocol.util.durations import format_duration_ms
from mqcluster.protocol.util.times import format_time, from_epoch_ms

JsonObject = dict[str, Any]

# JSON allows these in a string, but a terminal acts on them, or a reader takes them for line ends.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_encode_json = json.JSONEncoder(ensure_ascii=False).encode
_format_due_time = lru_cache(maxsize=64)(format_time)


def _optional_time(moment: datetime | None) -> str | None:
    return None if moment is None else format_time(moment)


def messages_jsonl(messages: Sequence[Message], *, with_body: bool = True) -> bytes:
    """Return a line of JSON for each message.

    The objects are spelled by hand for speed: `json.dumps` would redo for each message what its batch shares.
    """
    lines = []
    body = ""
    for _, same_batch in groupby(messages, attrgetter("batch")):
        batch = list(same_batch)
        first = batch[0]
        place = f'"topic": {quote(first.topic)}, "broker_group": {quote(first.broker_group)}, "queue": {first.queue}'
        stored_at = format_time(first.stored_at)
        for message in batch:
            tag = message.tag
            shard_key = message.shard_key
            properties = message.properties
            due_at = message.due_at
            if with_body:
                try:
                    body = f', "body": {quote(message.body.decode())}'
                except UnicodeDecodeError:
                    body = f', "body_base64": "{b64encode(message.body).decode()}"'
            lines.append(
                f'{{"id": "{message.id}", {place}, "offset": {message.offset}, '
                f'"tag": {"null" if tag is None else quote(tag)}, "keys": [{", ".join(map(quote, message.keys))}], '
                f'"shard_key": {"null" if shard_key is None else quote(shard_key)}, '
                f'"properties": {_encode_json(properties) if properties else "{}"}, "attempt": {message.attempt}, '
                f'"stored_at": "{stored_at}", '
                f'"due_at": {"null" if due_at is None else quote(_format_due_time(due_at))}{body}}}\n'
            )
    text = "".join(lines)
    if not text.isascii():
        text = _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode()


def message_json(message: Message, *, with_body: bool = True) -> JsonObject:
    fields: JsonObject = json.loads(messages_jsonl([message], with_body=with_body))
    return fields


def dead_letter_json(letter: DeadLetter, *, with_body: bool = True) -> JsonObject:
    return message_json(letter.message, with_body=with_body) | {
        "error": letter.error,
        "died_at": format_time(letter.died_at),
        "broadcast": letter.broadcast,
        "rejected": letter.rejected,
    }


def transaction_json(info: TransactionInfo, *, with_body: bool = True) -> JsonObject:
    return message_json(info.message, with_body=with_body) | {
        "offset": None,
        "producer_group": info.producer_group,
        "state": info.state,
        "checks": info.checks,
    }


def trace_json(trace: MessageStory, *, with_body: bool = True) -> JsonObject:
    return message_json(trace.message, with_body=with_body) | {
        "state": trace.state,
        "sent_at": format_time(trace.sent_at),
        "producer_group": trace.producer_group,
        "groups": [_progress_json(progress) for progress in trace.groups],
    }


def _progress_json(progress: GroupProgress) -> JsonObject:
    times = {"failed_at": _optional_time(progress.failed_at), "retry_at": _optional_time(progress.retry_at)}
    return progress._asdict() | times


def receipt_json(receipt: Receipt) -> JsonObject:
    return receipt._asdict() | {"due_at": _optional_time(receipt.due_at)}


def usage_json(usage: TopicUsage) -> JsonObject:
    return usage._asdict() | {"held_by": None if usage.held_by is None else usage.held_by._asdict()}


def topic_json(info: TopicInfo) -> JsonObject:
    return {
        "name": info.name,
        "queues": info.queues,
        "write_queues": info.write_queues,
        "messages": info.messages,
        "size_bytes": info.size_bytes,
        "end_offsets": info.end_offsets,
        "read_queues": info.queues,
        "broker_groups": [
            share._asdict() | {"read_queues": share.read_queues, "usage": usage_json(share.usage)}
            for share in info.shares
        ],
    }


def consumer_group_json(info: ConsumerGroupInfo, shown: Sequence[FeedInfo] | None = None) -> JsonObject:
    """The totals are always the whole group's. `shown` limits the subscriptions that are listed under "topics"."""
    subscriptions = info.feeds
    ages_ms = [each.oldest_unread_age_ms for each in subscriptions if each.oldest_unread_age_ms is not None]
    return {
        "name": info.name,
        "lag": info.lag,
        "retrying": sum(each.retrying for each in subscriptions),
        "dead_letters": sum(each.dead_letters for each in subscriptions),
        "oldest_unread_age_ms": max(ages_ms, default=None),
        "max_retries": info.max_retries,
        "retry_delays_ms": info.retry_delays_ms,
        "topics": [_subscription_json(each) for each in (subscriptions if shown is None else shown)],
    }


def _subscription_json(subscription: FeedInfo) -> JsonObject:
    queues_by_owner: dict[str | None, list[int]] = {}
    for queue in subscription.queues:
        queues_by_owner.setdefault(queue.owner, []).append(queue.queue)
    return subscription._asdict() | {
        "lag": subscription.lag,
        "members": [
            {"id": member, "held": held, "queues": queues_by_owner.get(member, [])}
            for member, held in zip(subscription.members, subscription.held, strict=True)
        ],
        "queues": [queue._asdict() for queue in subscription.queues],
    }


def broker_group_json(status: GroupStatus) -> JsonObject:
    return status._asdict() | {
        "members": [member._asdict() for member in status.members],
        "held_by": None if status.held_by is None else status.held_by._asdict(),
        "largest_topics": list(map(usage_json, status.largest_topics)),
        "slowed": [slowed._asdict() for slowed in status.slowed],
    }


def schedule_json(info: ScheduleInfo) -> JsonObject:
    fields = info._asdict() | {
        "every": None if info.every is None else format_duration_ms(round(info.every.total_seconds() * 1000)),
        "next_at": _optional_time(info.next_at),
        "last_at": _optional_time(info.last_at),
    }
    del fields["body"]
    try:
        return fields | {"body": info.body.decode()}
    except UnicodeDecodeError:
        return fields | {"body_base64": b64encode(info.body).decode()}


def delay_level_json(lane: LaneStatus) -> JsonObject:
    return lane._asdict() | {
        "delay": None if lane.delay_ms is None else format_duration_ms(lane.delay_ms),
        "next_due": None if lane.next_due_ms is None else format_time(from_epoch_ms(lane.next_due_ms)),
    }
