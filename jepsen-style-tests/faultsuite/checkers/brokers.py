"""Checkers of how the brokers behaved: how soon they recovered, and whether any crashed."""

# A broker survives these bugs, and repairs a state that differs, so only its log shows them.
_SIGNS_OF_A_BUG = (
    "Traceback (most recent call last)",
    "a bug in mqcluster",
    "the rest of the server goes on",
    "state mismatch",
)


def _incidents(history, kind):
    return (incident.description for incident in history.incidents if incident.kind == kind)


def recovery(history, limit_s):
    """After each heal a send is stored within the limit, and every repair and change of members ends."""
    for fault in history.faults:
        if fault.recovered is not None and fault.recovered - fault.healed > limit_s:
            yield f"sends took {fault.recovered - fault.healed:.1f} s to work after {fault.kind} ({fault.description})"
    yield from _incidents(history, "recovery")


def crashes(history, logs):
    """No broker exits, unless it left, was stopped or had an fsync fail; and none reports a bug."""
    yield from _incidents(history, "crashes")
    for name, text in logs.items():
        for line in text.splitlines():
            if any(sign in line for sign in _SIGNS_OF_A_BUG):
                yield f"{name} says: {line.strip()}"
