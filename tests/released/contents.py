"""Describes all that a group holds as plain JSON, through the public client. It changes nothing."""

import mqcluster


async def describe(client, message_ids, keys):
    """`message_ids` are looked up one by one, and `keys` lists the keys to search for in each topic."""
    admin = client.admin
    groups = await admin.groups()
    return {
        "topics": {topic.name: await _topic(client, topic) for topic in await admin.topics()},
        "groups": {group.name: _group(group) for group in groups},
        "dead_letters": {group.name: [*map(_dead_letter, await admin.dead_letters(group.name))] for group in groups},
        "transactions": [*map(_transaction, await admin.transactions())],
        "lanes": [
            _fields(lane, "level delay_ms released waiting next_due_ms") for lane in await admin.schedule_status()
        ],
        "by_id": {message_id: await _look_up(admin, message_id) for message_id in message_ids},
        "by_key": {
            topic: {key: [story.message.id for story in await admin.find_messages(topic, key)] for key in keys[topic]}
            for topic in keys
        },
    }


def _fields(record, names):
    return {name: getattr(record, name) for name in names.split()}


def _time(moment):
    return None if moment is None else moment.isoformat()


def _message(message):
    return {
        **_fields(message, "id topic queue offset tag keys shard_key properties attempt"),
        "body": message.body.decode("latin-1"),
        "stored_at": _time(message.stored_at),
        "due_at": _time(message.due_at),
    }


async def _topic(client, topic):
    async with client.subscribe(topic.name, idle=0) as subscription:
        messages = [message async for message in subscription]
    messages.sort(key=lambda message: (message.queue, message.offset))
    (share,) = topic.shares
    return {
        "write_queues": share.write_queues,
        "start_offsets": list(share.start_offsets),
        "end_offsets": list(share.end_offsets),
        "messages": [*map(_message, messages)],
    }


def _group(group):
    return {
        "max_retries": group.max_retries,
        "retry_delays_ms": list(group.retry_delays_ms),
        "feeds": [
            {
                **_fields(feed, "topic broadcast filter_kind filter retrying dead_letters"),
                "queues": [_fields(queue, "queue offset lag") for queue in feed.queues],
            }
            for feed in group.feeds
        ],
    }


def _dead_letter(letter):
    return {**_fields(letter, "error broadcast"), "died_at": _time(letter.died_at), "message": _message(letter.message)}


def _transaction(transaction):
    return {**_fields(transaction, "id producer_group state checks"), "message": _message(transaction.message)}


async def _look_up(admin, message_id):
    try:
        story = await admin.show_message(message_id)
    except mqcluster.NotFound:
        return None
    return {
        **_fields(story, "state producer_group"),
        "sent_at": _time(story.sent_at),
        "message": _message(story.message),
        "groups": [
            {**_fields(progress, "group broadcast state failures error"), "retry_at": _time(progress.retry_at)}
            for progress in story.groups
        ],
    }
