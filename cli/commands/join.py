"""`mqcluster join`: running a broker, and all of its settings."""

from typing import Any

import click

from mqcluster.cli.config.option import configurable
from mqcluster.cli.io.terminal import say
from mqcluster.cli.options import (
    ADDRESS,
    ADDRESSES,
    DURATION,
    SIZE,
    Parsed,
    checked,
    examples,
    name_of,
    parse_count,
    parse_seconds,
    setting,
)
from mqcluster.cli.runtime.serving import (
    rocketmq_grpc_option,
    rocketmq_options,
    serve_until_stopped,
    stop_with_stdin_option,
)
from mqcluster.cluster.settings import (
    DEFAULT_CHECK_POLICY,
    DEFAULT_CLUSTER_NAME,
    DEFAULT_DEDUP_WINDOW_S,
    DEFAULT_MIN_FREE_BYTES,
    DEFAULT_RETENTION_S,
    DEFAULT_STATE_CHECK_INTERVAL_S,
    check_body_limit,
    check_check_interval,
    check_levels,
    check_max_checks,
    check_retention,
    check_retention_size,
    check_state_check_interval,
    parse_hours,
)
from mqcluster.embedding.servers import run_broker
from mqcluster.protocol.limits import MAX_BODY_BYTES, MIB
from mqcluster.protocol.net.address import DEFAULT_ADDRESS
from mqcluster.protocol.util.durations import format_duration_ms, parse_levels_ms
from mqcluster.protocol.util.sizes import parse_size_bytes
from mqcluster.replication.raft.timeouts import DEFAULT_ELECTION_TIMEOUT_S, check_election_timeout


def _parse_levels_s(text: str) -> tuple[float, ...]:
    levels_ms = parse_levels_ms(text)
    check_levels(levels_ms)
    return tuple(level_ms / 1000 for level_ms in levels_ms)


@click.command(
    epilog=examples(
        "mqcluster join",
        "mqcluster join --config broker.toml",
        "mqcluster join --listen 127.0.0.1:9401 --data-dir b1 \\",
        "    --peers 127.0.0.1:9400,127.0.0.1:9401,127.0.0.1:9402",
    )
)
@setting("--listen", type=ADDRESS, default=DEFAULT_ADDRESS, help="The one port for peers and clients.")
@setting("--advertise", type=ADDRESS, help="Where others reach this broker, if not at --listen.")
@setting("--peers", type=ADDRESSES, default=(), help="The brokers to found a group with, or some of a live group.")
@setting("--data-dir", type=click.Path(), default="mqcluster-data", help="Where this broker keeps its data.")
@setting(
    "--broker-group",
    type=name_of("broker group"),
    metavar="NAME",
    help="The group's name: the stored one, or else 'default'.",
)
@setting(
    "--cluster-name",
    type=name_of("cluster"),
    metavar="NAME",
    default=DEFAULT_CLUSTER_NAME,
    help="The cluster that the group is part of.",
)
@setting("--namesrv", type=ADDRESSES, default=(), help="The name servers to register with.")
@setting("--http", type=ADDRESS, help="Serve metrics, health checks and the dashboard here.")
@rocketmq_grpc_option
@rocketmq_options
@setting("--credentials", type=click.Path(), help="The broker's credentials. Needed on any address but loopback.")
@setting(
    "--election-timeout",
    type=checked("duration", parse_seconds, check_election_timeout),
    default=format_duration_ms(round(DEFAULT_ELECTION_TIMEOUT_S * 1000)),
    help="How long a leader may be silent before it is replaced. Raise it for distant brokers.",
)
@setting(
    "--retention",
    type=checked("duration", parse_seconds, check_retention),
    default=f"{DEFAULT_RETENTION_S / 3600:g}h",
    help="How long messages are kept. What is still owed is kept longer.",
)
@setting(
    "--retention-size",
    "retention_bytes",
    type=checked("size", parse_size_bytes, check_retention_size),
    help="The most that the log may hold. By default, only time limits it.",
)
@setting(
    "--delete-hours",
    type=Parsed("hour,...", parse_hours),
    default=(),
    help="The local hours, 0 to 23, in which old messages are deleted. By default, any.",
)
@setting(
    "--max-body-size",
    "max_body_bytes",
    type=checked("size", parse_size_bytes, check_body_limit),
    default=f"{MAX_BODY_BYTES // MIB}MiB",
    help="Refuse a message with a larger body.",
)
@setting(
    "--delay-levels",
    type=Parsed("'delay ...'", _parse_levels_s),
    help="Replace the group's delay levels, as in '1s 5s 2d'.",
)
@setting(
    "--min-free",
    "min_free_bytes",
    type=SIZE,
    default=f"{DEFAULT_MIN_FREE_BYTES // MIB}MiB",
    help="Refuse sends when less of the disk is free.",
)
@setting(
    "--dedup-window",
    type=DURATION,
    default=format_duration_ms(round(DEFAULT_DEDUP_WINDOW_S * 1000)),
    help="How long a deduplication key is remembered.",
)
@setting(
    "--transaction-timeout",
    type=DURATION,
    default=format_duration_ms(DEFAULT_CHECK_POLICY.first_ms),
    help="How long a transaction may stay undecided before its producers are asked.",
)
@setting(
    "--transaction-check-interval",
    type=checked("duration", parse_seconds, check_check_interval),
    default=format_duration_ms(DEFAULT_CHECK_POLICY.interval_ms),
    help="How long until they are asked again.",
)
@setting(
    "--transaction-check-max",
    type=checked("n", parse_count, check_max_checks),
    default=DEFAULT_CHECK_POLICY.max_checks,
    help="After this many answers of 'unknown', a transaction is parked.",
)
@setting(
    "--state-check-interval",
    type=checked("duration", parse_seconds, check_state_check_interval),
    default=format_duration_ms(round(DEFAULT_STATE_CHECK_INTERVAL_S * 1000)),
    help="The pause between two comparisons of the brokers' states.",
)
@setting("--auto-create-topics/--no-auto-create-topics", default=True, help="Create a topic on its first send.")
@stop_with_stdin_option
@configurable(broker_conf=True)
def join(stop_with_stdin: bool, **settings: Any) -> None:
    """Run a broker in the foreground. Without --peers it is a group of one.

    SIGTERM or Ctrl-C hands the lead over, and stops it.
    """
    if serve_until_stopped(run_broker(**settings), lambda running: running.broker.left.wait(), stop_with_stdin):
        say(f"This broker has left its group, and has stopped. Its data in {settings['data_dir']} can be deleted.")
