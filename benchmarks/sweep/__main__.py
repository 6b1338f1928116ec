"""The command: python -m benchmarks.sweep."""

import itertools
import statistics
import threading
from contextlib import contextmanager, nullcontext

import click

from benchmarks.command import open_bench, records_option, run_options
from benchmarks.records import read_records
from benchmarks.report import describe_run, format_number, format_table
from benchmarks.sweep import programs
from benchmarks.sweep.features import FEATURES
from benchmarks.sweep.interfaces import time_command, time_program
from mqcluster import blocking
from mqcluster.cli.bench.inputs import made_up_orders
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

_INTERFACES = ("trio", "asyncio", "blocking", "CLI")
_SIZES = (1, 10)
_topics = (f"t{number}" for number in itertools.count())


@contextmanager
def _responding(servers, topic):
    with blocking.connect(servers) as client:
        thread = threading.Thread(target=client.respond, args=(topic, lambda m: m.body), kwargs={"group": topic})
        thread.start()
        yield
    thread.join()


def _rate(group, feature, interface, items, fields):
    topic = next(_topics)
    servers = group.servers
    with blocking.connect(servers) as client:
        client.admin.create_topic(topic)
    for program, options in feature.before:
        time_program("trio", servers, program, topic, items, **options)
    if interface == "CLI":
        (file := group.root / "input").write_bytes(b"\n".join(body for body, _, _ in items))
        values = {"topic": topic, "file": file, "count": len(items), "tag": items[0][2], **fields}
        return len(items) / time_command(servers, *(word.format(**values) for word in feature.command.split()))
    with _responding(servers, topic) if feature.program is programs.request else nullcontext():
        options = feature.options(topic, items)
        return len(items) / time_program(interface, servers, feature.program, topic, items, **options)


def _cells(bench, feature, records, fields):
    sizes = [list(itertools.islice(itertools.cycle(records), bench.count(feature.count * n))) for n in _SIZES]
    with bench.scratch() as root, LocalGroup(root, free_addresses(3)) as group:
        for interface in _INTERFACES:
            rates = (
                statistics.median(_rate(group, feature, interface, items, fields) for _ in range(bench.runs))
                for items in sizes
            )
            yield "" if interface == "CLI" and not feature.command else " / ".join(map(format_number, rates))
        group.kill(*group.processes)


@click.command(epilog=f"Features: {', '.join(FEATURES)}")
@click.argument("names", nargs=-1, type=click.Choice(list(FEATURES)), metavar="[FEATURE]...")
@run_options
@records_option
def main(names, runs, scale, parent, records):
    """Print each feature's items a second through each interface: at a usual size, and at ten times that."""
    fields = dict(zip(("key_field", "tag_field"), records[1:] if records else ("customer", "status"), strict=True))
    records = read_records(*records) if records else made_up_orders()
    lines = []
    with open_bench(parent, runs, scale) as bench:
        for name in names or FEATURES:
            feature = FEATURES[name]
            lines.append(
                (name, feature.title, f"{bench.count(feature.count):,}", *_cells(bench, feature, records, fields))
            )
            click.echo(" | ".join(lines[-1]), err=True)
    click.echo(f"{describe_run(runs, scale)}\n\n{format_table(('Feature', 'What', 'Usual size', *_INTERFACES), lines)}")


if __name__ == "__main__":
    main()
