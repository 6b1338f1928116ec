"""`mqcluster topic`: creating, resizing, showing and deleting topics."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click

from mqcluster.cli.io.terminal import counted, format_size, one_line, say, show, show_json, show_table
from mqcluster.cli.io.usage import USAGE_COLUMNS, format_retention, usage_cells
from mqcluster.cli.options import TOPIC, F, Parsed, examples, json_option, name_of, yes_option
from mqcluster.cli.runtime.running import ask, client_command
from mqcluster.client.client import Client
from mqcluster.client.json_forms import topic_json
from mqcluster.protocol.limits import DEFAULT_GROUP_NAME, MAX_QUEUES
from mqcluster.protocol.reports import TopicInfo, TopicShare
from mqcluster.protocol.topic_retention import to_retention_bytes, to_retention_ms


@click.group(epilog=examples("mqcluster topic create orders --queues 8", "mqcluster topic show orders"))
def topic() -> None:
    """Create, resize, inspect and delete topics."""


def _count_options(least: int) -> Callable[[F], F]:
    count = partial(click.option, type=click.IntRange(least, MAX_QUEUES), metavar="N")
    both = count("--queues", help="How many queues are written and read, in each broker group.")
    write = count("-w", "--write-queues", help="How many are written.")
    read = count("-r", "--read-queues", help="How many are read: at least as many.")
    where = click.option("--broker-group", type=name_of("broker group"), metavar="NAME", help="Only in this group.")
    return lambda callback: both(write(read(where(callback))))


def _checked_text(name: str, check: Callable[[str], int]) -> Parsed:
    """The library reads the same text, so it is only checked here."""

    def parse(text: str) -> str:
        check(text)
        return text

    return Parsed(name, parse)


def _retention_options(callback: F) -> F:
    time = click.option(
        "--retention",
        type=_checked_text("duration", to_retention_ms),
        help="How long messages are kept: a time, forever, or default for the brokers' setting.",
    )
    size = click.option(
        "--retention-size",
        type=_checked_text("size", to_retention_bytes),
        help="The most that it keeps in each broker group: a size, or none.",
    )
    return time(size(callback))


@topic.command(
    epilog=examples("mqcluster topic create orders --queues 8", "mqcluster topic create audit --retention forever")
)
@click.argument("name", metavar="TOPIC", type=TOPIC)
@_count_options(least=1)
@_retention_options
@json_option
@client_command
async def create(client: Client, name: str, as_json: bool, **settings: Any) -> None:
    """Create a topic in every broker group, by default with 4 queues in each.

    It succeeds if the topic exists, unless a setting differs. Repeating it finishes a creation that was cut short.
    """
    info = await client.admin.create_topic(name, **settings)
    _report(info, as_json, with_retention=bool(settings["retention"] or settings["retention_size"]))


@topic.command(
    epilog=examples(
        "mqcluster topic update orders -w 2 --yes",
        "mqcluster topic update orders -r 2",
        "mqcluster topic update orders --retention 30d --retention-size 10GiB",
    )
)
@click.argument("name", metavar="TOPIC", type=TOPIC)
@_count_options(least=0)
@_retention_options
@json_option
@yes_option
@client_command
async def update(
    client: Client,
    name: str,
    as_json: bool,
    yes: bool,
    retention: str | None,
    retention_size: str | None,
    **counts: Any,
) -> None:
    """Change a topic's queue counts or retention, or add it to a broker group.

    To shrink it, lower the write count, let the groups drain the other queues, and then lower the read count.
    """
    if _moves_shard_keys(await client.admin.topic(name), **counts):
        say(
            "Changing the write count moves shard keys: a key's new messages may overtake its unread ones, "
            "except for ordered consumers within one broker group."
        )
        await ask(f"Change the write count of {name}?", yes=yes)
    info = await client.admin.update_topic(name, retention=retention, retention_size=retention_size, **counts)
    _report(info, as_json, with_retention=bool(retention or retention_size))


def _moves_shard_keys(
    info: TopicInfo, queues: int | None, write_queues: int | None, read_queues: int | None, broker_group: str | None
) -> bool:
    """Tell whether an update with these counts changes how many queues are written in some broker group."""
    new_count = queues if write_queues is None else write_queues
    old_counts = {share.broker_group: share.write_queues for share in info.shares}
    if broker_group and broker_group not in old_counts:  # the topic is being added to that group
        return bool(read_queues if new_count is None else new_count)
    if new_count is None:
        return False
    if broker_group:
        return old_counts[broker_group] != new_count
    return any(old_count not in (0, new_count) for old_count in old_counts.values())


def _report(info: TopicInfo, as_json: bool, *, with_retention: bool) -> None:
    if as_json:
        show_json(topic_json(info))
    else:
        written = "" if info.write_queues == info.queues else f", and writes to {info.write_queues:,}"
        names = [share.broker_group for share in info.shares]
        noun = "broker groups" if len(names) > 1 else "broker group"
        where = "" if names == [DEFAULT_GROUP_NAME] else f" in {noun} {', '.join(names)}"
        say(f"Topic {info.name} has {counted(info.queues, 'queue')}{where}{written}.")
        if with_retention:
            usage = info.shares[0].usage
            limit = "" if usage.retention_bytes is None else f", up to {format_size(usage.retention_bytes)}"
            say(f"Its retention is {format_retention(usage)}{limit}.")


@topic.command("list", epilog=examples("mqcluster topic list --json"))
@json_option
@client_command
async def list_topics(client: Client, as_json: bool) -> None:
    """List the topics, with a row for each broker group that they are in."""
    topics = await client.admin.topics()
    if as_json:
        show_json({"topics": [topic_json(info) for info in topics]})
    elif topics:
        rows = [(info.name, *_listed(share)) for info in topics for share in info.shares]
        show_table(("TOPIC", "BROKER GROUP", "QUEUES", "WRITTEN", "MESSAGES", "SIZE", "RETENTION"), rows)
    else:
        say("There are no topics. Create one with: mqcluster topic create TOPIC")


def _listed(share: TopicShare) -> tuple[object, ...]:
    size = format_size(share.usage.size_bytes)
    return (
        share.broker_group,
        share.read_queues,
        share.write_queues,
        share.messages,
        size,
        format_retention(share.usage),
    )


@topic.command("show", epilog=examples("mqcluster topic show orders"))
@click.argument("name", metavar="TOPIC", type=TOPIC)
@json_option
@client_command
async def show_topic(client: Client, name: str, as_json: bool) -> None:
    """Show a topic's queues, what it takes on disk, and what holds that."""
    info = await client.admin.topic(name)
    if as_json:
        show_json(topic_json(info))
        return
    show(f"Topic {info.name}: {counted(info.messages, 'message')}")
    rows = [
        (share.broker_group, queue, share.start_offsets[queue], end, "yes" if queue < share.write_queues else "no")
        for share in info.shares
        for queue, end in enumerate(share.end_offsets)
    ]
    show_table(("BROKER GROUP", "QUEUE", "OLDEST OFFSET", "NEXT OFFSET", "WRITTEN"), rows)
    usages = [(share.broker_group, *usage_cells(share.usage)) for share in info.shares]
    show_table(("BROKER GROUP", *USAGE_COLUMNS), usages)
    for share in info.shares:
        for note in _notes_on(share):
            show(one_line(f"In {share.broker_group}: {note}" if len(info.shares) > 1 else note))


def _notes_on(share: TopicShare) -> Iterator[str]:
    usage = share.usage
    if usage.waiting_bytes:
        yield f"Delayed messages, open transactions and dead letters take {format_size(usage.waiting_bytes)} of that."
    if usage.deleted_early:
        yield f"A size limit has deleted {counted(usage.deleted_early, 'message')} early, under the present leader."
    if usage.held_by is not None:
        yield usage.held_by.explain()


@topic.command(epilog=examples("mqcluster topic delete orders --yes"))
@click.argument("name", metavar="TOPIC", type=TOPIC)
@yes_option
@client_command
async def delete(client: Client, name: str, yes: bool) -> None:
    """Delete a topic with its messages, delayed ones too, and every group's positions and dead letters in it."""
    info = await client.admin.topic(name)
    await ask(f"Delete topic {name} and its {counted(info.messages, 'message')}?", yes=yes)
    await client.admin.delete_topic(name)
    say(f"Topic {name} is deleted.")
