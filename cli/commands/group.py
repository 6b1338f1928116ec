"""`mqcluster group`: showing and changing consumer groups."""

from typing import Any

import click

from mqcluster.cli.io.terminal import counted, one_line, say, show, show_json, show_table
from mqcluster.cli.options import (
    MEMBER,
    START,
    TOPIC,
    Parsed,
    check_one_filter,
    examples,
    filter_options,
    group_argument,
    json_option,
    yes_option,
)
from mqcluster.cli.runtime.running import ask, ask_at_terminal, client_command, run_with_client, server_options
from mqcluster.client.client import Client
from mqcluster.client.consumer.subscription import Start
from mqcluster.client.json_forms import consumer_group_json
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, HeldMessage, QueueProgress
from mqcluster.protocol.stranded_retries import stranded_retries
from mqcluster.protocol.util.durations import format_duration_ms, parse_levels_ms

_HELD_SHOWN = 20


def _parse_delays(text: str) -> list[float]:
    if not (delays_ms := parse_levels_ms(text)):
        raise InvalidRequest("the list of delays is empty. Write it like '1s 5s 2m'.")
    return [delay_ms / 1000 for delay_ms in delays_ms]


@click.group(epilog=examples("mqcluster group list", "mqcluster group show billing"))
def group() -> None:
    """Inspect and change consumer groups."""


@group.command("list", epilog=examples("mqcluster group list --json"))
@json_option
@client_command
async def list_groups(client: Client, as_json: bool) -> None:
    """List the groups, with a row for each topic and broadcast member."""
    groups = await client.admin.groups()
    if as_json:
        show_json({"groups": [consumer_group_json(info) for info in groups]})
    elif groups:
        headings = ("GROUP", "TOPIC", "BROADCAST", "MEMBERS", "LAG", "RETRYING", "DEAD", "OLDEST UNREAD")
        show_table(headings, [row for info in groups for row in _rows(info)])
    else:
        say("There are no groups. Start one with: mqcluster consume TOPIC --group GROUP")


@group.command("show", epilog=examples("mqcluster group show billing"))
@group_argument
@json_option
@client_command
async def show_group(client: Client, name: str, as_json: bool) -> None:
    """Show a group's settings, its members with what they hold, and how far behind it is."""
    info = await client.admin.group(name)
    if as_json:
        show_json(consumer_group_json(info))
        return
    show(f"Group {info.name}: lag {info.lag:,}")
    show(f"Max retries: {'the default' if info.max_retries is None else info.max_retries}")
    show(f"Retry delays: {' '.join(map(format_duration_ms, info.retry_delays_ms))}")
    for subscription in info.feeds:
        _show_subscription(subscription)
    if any(any(subscription.held) for subscription in info.feeds):
        _show_held(await client.admin.held_messages(name, limit=_HELD_SHOWN))
    for warning in stranded_retries(info):
        say(f"Warning: {warning}")


@group.command(
    epilog=examples(
        "mqcluster group update billing --max-retries 3 --retry-delays '1s 5s'",
        "mqcluster group update billing --topic orders --tags 'paid || refunded'",
    )
)
@group_argument
@click.option("--max-retries", type=click.IntRange(0), metavar="N", help="After this many, a message is a dead letter.")
@click.option("--retry-delays", type=Parsed("delays", _parse_delays), help="Such as '1s 5s'. The last one repeats.")
@click.option("--topic", type=TOPIC, help="The topic whose filter --tags or --where replaces.")
@filter_options
@server_options
def update(name: str, servers: tuple[str, ...], timeout: float, **changes: Any) -> None:
    """Change a group's settings or its filter, creating the group if it is new."""
    check_one_filter(changes["tags"], changes["where"])
    if (changes["topic"] is None) != (changes["tags"] is None and changes["where"] is None):
        raise click.UsageError("a group has a filter for each topic. Give --topic together with --tags or --where.")
    run_with_client(servers, timeout, lambda client: client.admin.update_group(name, **changes))
    say(f"Group {name} is updated.")


@group.command(epilog=examples("mqcluster group reset billing --topic orders --to 2030-01-31T09:00"))
@group_argument
@click.option("--topic", type=TOPIC, required=True, help="The topic to move in.")
@click.option("--to", type=START, required=True, help="earliest, latest, or an ISO 8601 time.")
@yes_option
@client_command
async def reset(client: Client, name: str, topic: str, to: Start, yes: bool) -> None:
    """Move a group, with its broadcast members, to another place in a topic. It may be running."""
    await ask_at_terminal(f"Move group {name} in {topic} to {to}, skipping or repeating messages?", yes=yes)
    await client.admin.reset_group(name, topic, to)
    say(f"Group {name} now reads {topic} from {to}.")


@group.command(epilog=examples("mqcluster group delete billing --yes"))
@group_argument
@yes_option
@client_command
async def delete(client: Client, name: str, yes: bool) -> None:
    """Delete a group that has no live members, with its positions, retries and dead letters."""
    info = await client.admin.group(name)
    dead = counted(sum(subscription.dead_letters for subscription in info.feeds), "dead letter")
    await ask(f"Delete group {name}, which has a lag of {info.lag:,} and {dead}?", yes=yes)
    await client.admin.delete_group(name)
    say(f"Group {name} is deleted.")


@group.command("remove-member", epilog=examples("mqcluster group remove-member caches cache-7 --yes"))
@group_argument
@click.argument("member", type=MEMBER)
@yes_option
@client_command
async def remove_member(client: Client, name: str, member: str, yes: bool) -> None:
    """Remove a broadcast member that has stopped for good, so that the log no longer keeps messages for it."""
    subscriptions = [each for each in (await client.admin.group(name)).feeds if each.broadcast == member]
    if subscriptions:  # if there are none, the brokers say so
        lag = sum(subscription.lag for subscription in subscriptions)
        dead = counted(sum(subscription.dead_letters for subscription in subscriptions), "dead letter")
        await ask(f"Remove member {member} of group {name}, which has a lag of {lag:,} and {dead}?", yes=yes)
    await client.admin.remove_member(name, member)
    say(f"Member {member} is removed from group {name}.")


def _rows(info: ConsumerGroupInfo) -> list[tuple[object, ...]]:
    if not info.feeds:
        return [(info.name, None, None, 0, 0, 0, 0, None)]
    return [
        (
            info.name,
            subscription.topic,
            subscription.broadcast,
            len(subscription.members),
            subscription.lag,
            subscription.retrying,
            subscription.dead_letters,
            _oldest_unread_age(subscription),
        )
        for subscription in info.feeds
    ]


def _show_subscription(subscription: FeedInfo) -> None:
    broadcast = f", broadcast member {subscription.broadcast}" if subscription.broadcast else ""
    show(f"\nTopic {subscription.topic}{broadcast}")
    if subscription.filter is not None:
        show(f"Filter ({subscription.filter_kind}): {one_line(subscription.filter)}")
    age = _oldest_unread_age(subscription)
    oldest = f", oldest unread {age} ago" if age else ""
    dead = counted(subscription.dead_letters, "dead letter")
    show(f"Lag {subscription.lag:,}, {subscription.retrying:,} retrying, {dead}{oldest}")
    if subscription.members:
        show_table(("MEMBER", "HOLDS"), list(zip(subscription.members, subscription.held, strict=True)))
    else:
        show("No live members")
    columns = 4 if any(queue.owner for queue in subscription.queues) else 3  # only RocketMQ's consumers lock queues
    rows = [(_queue_label(subscription, queue), queue.offset, queue.lag, queue.owner) for queue in subscription.queues]
    show_table(("QUEUE", "OFFSET", "LAG", "LOCKED BY")[:columns], [row[:columns] for row in rows])


def _show_held(held: list[HeldMessage]) -> None:
    show("\nHeld for longest")
    rows = [
        (
            each.id,
            each.topic,
            each.attempt,
            format_duration_ms(each.held_ms),
            each.member + " (silent)" * each.member_is_silent,
        )
        for each in held
    ]
    show_table(("MESSAGE", "TOPIC", "ATTEMPT", "FOR", "MEMBER"), rows)


def _queue_label(subscription: FeedInfo, queue: QueueProgress) -> str:
    """A queue's number comes with its broker group if the topic is in several."""
    is_spread = subscription.queues[0].broker_group != subscription.queues[-1].broker_group
    return f"{queue.broker_group}/{queue.queue}" if is_spread else str(queue.queue)


def _oldest_unread_age(subscription: FeedInfo) -> str | None:
    age_ms = subscription.oldest_unread_age_ms
    if age_ms is None:
        return None
    if age_ms < 1000:
        return format_duration_ms(max(age_ms, 0))
    return format_duration_ms(round(age_ms, -3))  # to the second
