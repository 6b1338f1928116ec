"""`mqcluster status`: showing or watching each group's leader and brokers."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress

import click
import trio

from mqcluster.cli.io.streams import write_stdout
from mqcluster.cli.io.terminal import format_size, format_table, one_line, show, show_json
from mqcluster.cli.io.usage import USAGE_COLUMNS, usage_cells
from mqcluster.cli.options import DURATION, examples, json_option
from mqcluster.cli.runtime.running import run_with_client, server_options
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.client.client import Client, connect
from mqcluster.client.json_forms import broker_group_json
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.reports import GroupStatus, MemberStatus
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import format_time

_INTERVAL_S = 1.0
_SHORTEST_INTERVAL_S = 0.1
# A watch says this soon that nothing answers, or it would show a healthy group for the whole --timeout.
_WATCH_TIMEOUT_S = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


@click.command(
    epilog=examples("mqcluster status --servers 127.0.0.1:9400,127.0.0.1:9401 --json", "mqcluster status --watch")
)
@json_option
@click.option("--check", is_flag=True, help="Exit 1, and say why, unless every group and broker is healthy.")
@click.option("--watch", is_flag=True, help="Keep showing it, through any outage, until Ctrl-C.")
@click.option("--interval", type=DURATION, help="The pause between the reports of --watch.  [default: 1s]")
@server_options
def status(
    servers: tuple[str, ...], timeout: float, as_json: bool, check: bool, watch: bool, interval: float | None
) -> None:
    """Show each group's leader and brokers. LAG counts the log entries by which a broker trails the leader."""

    async def show_once(client: Client) -> None:
        groups, missing = await client.admin._status_and_missing()
        if as_json:
            show_json({"groups": list(map(broker_group_json, groups)), "missing": missing})
        else:
            show("\n".join(_as_lines(groups, missing)))
        if check and (problems := list(_problems(groups, missing))):
            raise click.ClickException(one_line(f"not healthy: {'; '.join(problems)}."))

    if check and watch:
        raise click.UsageError("--check and --watch were given together, but --watch never ends. Give one.")
    if interval is not None and not watch:
        raise click.UsageError("--interval is for --watch. Give that too.")
    if interval is not None and interval < _SHORTEST_INTERVAL_S:
        raise click.UsageError("--interval is too short. Give 100ms or more.")
    if watch:
        trio.run(_Watch(interval or _INTERVAL_S, as_json=as_json).run, servers, min(timeout, _WATCH_TIMEOUT_S))
    else:
        run_with_client(servers, timeout, show_once)


def _problems(groups: list[GroupStatus], missing: list[str]) -> Iterator[str]:
    """Say what fails `--check`. Lag does not, since a healthy follower has some under load."""
    for group in groups:
        if group.leader is None:
            yield f"group {group.name} has no leader"
        for member in group.members:
            if member.role == "unreachable":
                yield f"{member.address} is unreachable"
            elif member.role == "learner":
                yield f"{member.address} does not vote yet"
            if member.disk_full:
                yield f"the disk of {member.address} is full"
            if member.state_differs:
                yield f"the state of {member.address} differs"
    for name in missing:
        yield f"group {name} is missing"


class _Watch:
    """`status --watch`: it reports again and again, and connects anew after each outage."""

    def __init__(self, interval_s: float, *, as_json: bool) -> None:
        self._interval_s = interval_s
        self._as_json = as_json
        # Name servers forget a group that is down, which is the one that a watch must keep showing.
        self._seen: dict[str, GroupStatus] = {}

    async def run(self, servers: tuple[str, ...], timeout_s: float) -> None:
        async with until_signalled():
            with suppress(BrokenPipeError):
                while True:
                    await self._report([], [], await self._until_outage(servers, timeout_s))

    async def _until_outage(self, servers: tuple[str, ...], timeout_s: float) -> str:
        """Report until nothing answers, and return why.

        Each outage gets a new client: the old one would refuse a group that `dev` has made anew at the same address.
        """
        known = [member.address for group in self._seen.values() for member in group.members]
        try:
            async with connect([*servers, *known], timeout=timeout_s) as client:
                while True:
                    groups, missing = await client.admin._status_and_missing()
                    await self._report(groups, missing, None)
        except Unavailable as error:
            return str(error).removeprefix("the deadline passed, and nothing was done: ")

    async def _report(self, answers: list[GroupStatus], missing: list[str], error: str | None) -> None:
        self._seen = {name: _as_unreachable(group) for name, group in self._seen.items()}
        self._seen.update((group.name, group) for group in answers)
        groups = [self._seen[name] for name in sorted(self._seen)]
        time = format_time(current_clock().now())
        lines = [time]
        if error:
            lines.append(f"No answer: {one_line(error)}")
        lines += _as_lines(groups, missing)
        if self._as_json:
            text = json.dumps(
                {"time": time, "groups": list(map(broker_group_json, groups)), "missing": missing, "error": error}
            )
        elif sys.stdout.isatty():
            text = _CLEAR_SCREEN + "\n".join(_fit_to_screen(lines))
        else:
            text = "\n".join([*lines, ""])
        await write_stdout(f"{text}\n".encode())
        await trio.sleep(self._interval_s)


def _as_unreachable(group: GroupStatus) -> GroupStatus:
    members = tuple(MemberStatus(member.address, "unreachable") for member in group.members)
    return GroupStatus(group.name, group.id, term=0, leader=None, log_bytes=0, members=members)


def _fit_to_screen(lines: Iterable[str]) -> list[str]:
    """Wrap the lines, and leave out those that would scroll the first away. The last row is left for the cursor."""
    width, height = shutil.get_terminal_size()
    rows = [row for line in lines for row in textwrap.wrap(line, width)]
    if len(rows) < height:
        return rows
    shown = height - 2
    return [*rows[:shown], f"({len(rows) - shown} more lines)"]


def _as_lines(groups: list[GroupStatus], missing: list[str]) -> Iterator[str]:
    for group in groups:
        yield one_line(f"Group {group.name}: {_state(group)}")
        yield from format_table(("ADDRESS", "ROLE", "LAG", "CLOCK SKEW", "DISK"), map(_member_row, group.members))
        if differing := [member.address for member in group.members if member.state_differs]:
            yield one_line(f"State mismatch at {', '.join(differing)}. The leader's log says what is being done.")
        if group.largest_topics:
            rows = [(usage.name, *usage_cells(usage)) for usage in group.largest_topics]
            yield from format_table(("LARGEST TOPICS", *USAGE_COLUMNS), rows)
        if group.held_by is not None:
            yield one_line(f"Retention cannot free part of the log. {group.held_by.explain()}")
        for slowed in group.slowed:
            yield one_line(slowed.explain())
    for name in missing:
        yield one_line(f"Group {name}: missing. Topics are written there, but no server lists it. Start its brokers.")


def _state(group: GroupStatus) -> str:
    lead = f"led by {group.leader}" if group.leader else "no leader (a majority of its brokers must be running)"
    if all(member.role == "unreachable" for member in group.members):
        return lead  # nobody has told its term or its size
    return f"{lead}, term {group.term}, {format_size(group.log_bytes)} of log"


def _member_row(member: MemberStatus) -> tuple[object, ...]:
    if member.role == "unreachable":
        return member.address, member.role, member.lag, None, None
    skew = None if member.clock_skew_ms is None else f"{member.clock_skew_ms:,} ms"
    return member.address, member.role, member.lag, skew, "full" if member.disk_full else "ok"
