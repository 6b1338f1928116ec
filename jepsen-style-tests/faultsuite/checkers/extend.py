"""Checkers of topics that are extended to a new broker group while their consumer group is stopped.

Each topic has its turn, and is the `process` of its operations. A `show` gives the group's settings after the first
sends, and before any member has brought its filter. A `drained` follows once a member has been given all that the
brokers say it is owed.
"""

from faultsuite.checkers.groups import attempt, by_value
from faultsuite.checkers.queues import sends
from faultsuite.checkers.timers import SLACK_MS
from faultsuite.history import OK

WANTED_TAG = "wanted"
MAX_RETRIES = 1
# Both are longer than by default, which is 1 s. So a default shows as too early, which no fault or load excuses.
RETRY_DELAY_MS = 1300
FIRST_LEVEL_MS = 2000
RETRY_SETTINGS = {"max_retries": MAX_RETRIES, "retry_delays_ms": [RETRY_DELAY_MS]}


def skipped(ops):
    """The group gets every acknowledged message that passes its filter, in whichever broker group it is."""
    drained = {op.process for op in ops if op.kind == "drained"}
    deliveries = by_value(ops, "deliver")
    for op in sends(ops):
        if op.outcome == OK and op.process in drained and op.details["tag"] == WANTED_TAG:
            for receipt in op.placed:
                if receipt.value not in deliveries:
                    yield f"{receipt.value}, in queue {receipt.queue} of {op.process}, never reached its group"


def filter_in_force(ops):
    """The group gets nothing that its filter excludes, and the brokers have that filter before a member brings it."""
    excluded = {value for op in sends(ops) if op.details["tag"] != WANTED_TAG for value in op.values}
    for op in ops:
        if op.kind == "deliver" and op.values[0] in excluded:
            yield f"{op.process} got {op.values[0]} from queue {op.placed[0].queue}, though it is filtered out"
        if op.kind == "show" and op.outcome == OK and op.details["filter"] != WANTED_TAG:
            yield f"{op.process} has the filter {op.details['filter']!r} in its new broker group"


def retries_in_force(ops):
    """Failures are retried as often as the group has set, and no sooner."""
    failures = by_value(ops, "retry")
    for op in ops:
        if op.kind == "show" and op.outcome == OK:
            for name, setting in RETRY_SETTINGS.items():
                if op.details[name] != setting:
                    yield f"{op.process} is shown with {name} {op.details[name]}, not {setting}"
        elif op.kind == "deliver" and attempt(op) > 1:
            what = f"attempt {attempt(op)} of {op.values[0]}, in queue {op.placed[0].queue} of {op.process},"
            failed_at = min((failure.start for failure in failures[op.values[0]]), default=0)
            if attempt(op) > MAX_RETRIES + 1:
                yield f"{what} is past the limit"
            elif (waited_ms := (op.start - failed_at) * 1000) < RETRY_DELAY_MS - SLACK_MS:
                yield f"{what} came after {waited_ms:,.0f} ms, not {RETRY_DELAY_MS:,}"


def levels_in_force(ops):
    """A message of level 1 is due after the delay that was set before its broker group was there."""
    for op in sends(ops):
        for receipt in op.placed if "delay_level" in op.details else ():
            if (delay_ms := receipt.due_ms - op.start * 1000) < FIRST_LEVEL_MS - SLACK_MS:
                yield f"{receipt.value}, in {receipt.queue}, is due after {delay_ms:,.0f} ms, not {FIRST_LEVEL_MS:,}"
