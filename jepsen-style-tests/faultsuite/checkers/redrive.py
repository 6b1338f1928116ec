"""Checkers of requests to redrive or purge all of a group's dead letters.

A `list` names the letters while nothing is on its way, and there is one on each side of every request. A `latecomers`
operation names messages that were sent when the request had visibly begun, and that die at once. A `redelivery` names
redriven messages, each with its place in the group's retries. Two deliveries from one place are of one copy.
"""

from collections import Counter
from dataclasses import dataclass, field

from faultsuite.history import FAILED, OK, Op

REDRIVE = "redrive"
PURGE = "purge"


@dataclass
class Request:
    """One request, and what was seen from its start until the next listing."""

    op: Op
    before: set[str]
    after: set[str] = field(default_factory=set)
    latecomers: set[str] = field(default_factory=set)
    copies: Counter[str] = field(default_factory=Counter)

    def __str__(self):
        return f"{self.op.process}, a {self.op.kind} of {len(self.before):,} letters,"

    def times_acted_on(self, letter):
        return self.copies[letter] if self.op.kind == REDRIVE else int(letter not in self.after)


def _requests(ops):
    """Yield each request that has been followed by a listing."""
    listed = set()
    places = set()
    request = None
    for op in ops:
        if op.kind in (REDRIVE, PURGE):
            request = Request(op, listed)
        elif op.kind == "list":
            listed = set(op.values)
            if request is not None:
                request.after = listed
                yield request
            request = None
        elif op.kind == "latecomers" and op.outcome == OK and request is not None:
            request.latecomers.update(op.values)
        elif op.kind == "redelivery":
            for value, place in zip(op.values, op.details["places"], strict=True):
                if place not in places and request is not None:
                    request.copies[value] += 1
                places.add(place)


def _some(letters):
    return f"{len(letters):,}, such as {min(letters)}"


def acted_once(ops):
    """A request acts once on each letter that was there when it began. One that was refused acts on none."""
    for request in _requests(ops):
        times = {letter: request.times_acted_on(letter) for letter in request.before}
        if repeated := [letter for letter, count in times.items() if count > 1]:
            yield f"{request} acted more than once on {_some(repeated)}"
        if request.op.outcome == OK and (missed := [letter for letter, count in times.items() if not count]):
            yield f"{request} passed over {_some(missed)}"
        if request.op.outcome == FAILED and (touched := [letter for letter, count in times.items() if count]):
            yield f"{request} was refused, and yet acted on {_some(touched)}"


def acted_on_others(ops):
    """A request leaves alone the letters that died after it began."""
    for request in _requests(ops):
        if others := (request.copies.keys() - request.before) | (request.latecomers - request.after):
            yield f"{request} also acted on letters that died after it began: {_some(others)}"


def miscounted(ops):
    """A request reports as many letters as there were when it began."""
    for request in _requests(ops):
        if request.op.outcome == OK and request.op.details["count"] != len(request.before):
            yield f"{request} reported {request.op.details['count']:,}"
