"""A RocketMQ consumer's message selector, as one of mqcluster's filters."""

from functools import lru_cache

from mqcluster.client.producer.records import read_filter
from mqcluster.gateway.rocketmq.properties import DROPPED
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.groups import FilterSpec

# RocketMQ's broker adds these to a message. No message has them here, so a condition on one would skip them all.
_NEVER_SET = frozenset(
    (
        *("CLUSTER", "REAL_TOPIC", "REAL_QID", "MSG_REGION", "TRACE_ON", "TRANSACTION_CHECK_TIMES"),
        *("TIMER_OUT_MS", "TIMER_ENQUEUE_MS", "TIMER_DEQUEUE_MS", "TIMER_ROLL_TIMES", *DROPPED),
    )
)


def to_filter(kind: str, text: str) -> FilterSpec:
    if kind == "SQL92":
        return _sql_filter(text)
    if kind not in ("TAG", ""):
        raise InvalidRequest(f"filters of the type {kind!r:.40} are not supported. Use TAG or SQL92.")
    tags = [tag for part in text.split("||") if (tag := part.strip())]
    return FilterSpec(*read_filter(tags or None, None))


@lru_cache(maxsize=1024)  # a pull may bring its filter with it
def _sql_filter(text: str) -> FilterSpec:
    from mqcluster.cluster.filters import sql  # the parser library would add to every broker's start

    kind, text = read_filter(None, text)
    if missing := _NEVER_SET & sql.property_names(text):
        raise InvalidRequest(
            f"the filter reads {min(missing)}, which mqcluster does not keep on messages. "
            "Have the producer set a property of its own, and filter on that."
        )
    return FilterSpec(kind, sql.with_exact_names(text))
