"""What the tests of look-up share."""

from support import take, until


async def states(client, key, topic="orders"):
    """Return (body, state) for each message with a key, having checked that `show_message` tells the same."""
    stories = await client.admin.find_messages(topic, key)
    for story in stories:
        shown = await client.admin.show_message(story.message.id)
        assert (shown.message.body, shown.message.offset) == (story.message.body, story.message.offset)
        assert shown[1:4] == story[1:4]
    return [(story.message.body, story.state) for story in stories]


async def ids(client, key, topic="orders", **options):
    return [story.message.id for story in await client.admin.find_messages(topic, key, **options)]


async def progress(client, key, group="billing"):
    """Return how far a group has got with the one message that has a key."""
    (story,) = await client.admin.find_messages("orders", key)
    (found,) = (progress for progress in story.groups if progress.group == group)
    return found


async def until_progress(client, key, state, group="billing"):
    async def reached():
        return found if (found := await progress(client, key, group)).state == state else None

    return await until(reached)


async def fail_next(client, error, group="billing"):
    async with client.subscribe("orders", group=group) as messages:
        (message,) = await take(messages, 1)
        message.retry(error)


async def undecided(client, body, **options):
    async with client.transaction("orders", body, producer_group="checkout", **options) as txn:
        txn.defer()
    return txn.id


async def send_numbered(client, numbers):
    """Send one message for each number, with that as its key. Return their ids, by key."""
    return {str(number): (await client.send("orders", b"", keys=[str(number)])).id for number in numbers}


async def check_found(client, sent):
    assert {key: await ids(client, key) for key in sent} == {key: [message_id] for key, message_id in sent.items()}


def index_files(data_dir):
    return sorted(data_dir.glob("*.index"))
