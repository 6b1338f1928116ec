"""What a topic takes on disk, as `topic` and `status` show it."""

from mqcluster.cli.io.terminal import format_size
from mqcluster.protocol.reports import TopicUsage
from mqcluster.protocol.topic_retention import FOREVER
from mqcluster.protocol.util.durations import format_duration_ms

USAGE_COLUMNS = ("SIZE", "RETENTION", "SIZE LIMIT", "HELD BY", "SENDS")


def format_retention(usage: TopicUsage) -> str:
    return FOREVER if usage.retention_ms is None else format_duration_ms(usage.retention_ms)


def usage_cells(usage: TopicUsage) -> tuple[str | None, ...]:
    limit = None if usage.retention_bytes is None else format_size(usage.retention_bytes)
    holder = None if usage.held_by is None else usage.held_by.group
    sends = "refused" if usage.refuses_sends else "ok"
    return format_size(usage.size_bytes), format_retention(usage), limit, holder, sends
