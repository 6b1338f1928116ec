"""The checkers of broadcast, request-reply and locks, on small histories with known anomalies."""

from itertools import count

import pytest
from faultsuite.checkers import broadcast, locks, request_reply
from faultsuite.history import FAILED, OK, UNKNOWN, Op, Placed


def op(kind, process, at, value=None, outcome=OK, **details):
    placed = [Placed(value, "g/0", 0)] if kind in ("deliver", "final-read") else []
    return [Op("w", process, kind, [value] if value else [], details, at, at + 0.1, outcome, placed)]


def complaints(ops, *checkers):
    return {checker.__name__ for checker in checkers if list(checker(ops))}


END = op("end", "suite", 99)
FIRST_HAS_IT = op("send", "sender", 1, "a") + op("deliver", "cache-1", 2, "a") + op("commit", "cache-1", 3, "a")
SECOND_GETS_IT = FIRST_HAS_IT + op("deliver", "cache-2", 4, "a")

BROADCASTS = {
    "sound": (SECOND_GETS_IT + op("commit", "cache-2", 5, "a"), set()),
    "one member's acknowledgement counts for both": (FIRST_HAS_IT, {"missed"}),
    "left in hand, and never given again": (SECOND_GETS_IT, {"missed"}),
    "given again after a commit": (
        SECOND_GETS_IT + op("commit", "cache-2", 5, "a") + op("deliver", "cache-2", 6, "a"),
        {"redelivered"},
    ),
    "given again after an unknown commit": (
        SECOND_GETS_IT + op("commit", "cache-2", 5, "a", UNKNOWN) + op("deliver", "cache-2", 6, "a"),
        set(),
    ),
}


@pytest.mark.parametrize(("ops", "expected"), BROADCASTS.values(), ids=BROADCASTS)
def test_broadcast(ops, expected):
    assert complaints(ops + END, broadcast.missed, broadcast.redelivered) == expected


GOOD = next(value for n in count() if not request_reply.fails(value := f"r-{n}"))
BAD = next(value for n in count() if request_reply.fails(value := f"r-{n}"))
HANDLED = op("handle", "responder", 2, GOOD)
STORED = op("final-read", "reader", 9, GOOD)

REQUESTS = {
    "sound": (op("send", "caller", 1, GOOD, result=request_reply.answer_to(GOOD)) + HANDLED + STORED, set()),
    "another's result": (op("send", "caller", 1, GOOD, result=request_reply.answer_to(BAD)), {"wrong_answer"}),
    "an error as a result": (op("send", "caller", 1, BAD, result=request_reply.answer_to(BAD)), {"wrong_answer"}),
    "refused, and handled": (op("send", "caller", 1, GOOD, FAILED) + HANDLED + STORED, {"handled_wrongly"}),
    "handled, and then lost": (op("send", "caller", 1, GOOD, UNKNOWN) + HANDLED, {"not_stored"}),
}


@pytest.mark.parametrize(("ops", "expected"), REQUESTS.values(), ids=REQUESTS)
def test_request_reply(ops, expected):
    checkers = (request_reply.wrong_answer, request_reply.handled_wrongly, request_reply.not_stored)
    assert complaints(ops + END, *checkers) == expected


def lock(member, at, held=("g/0",)):
    return op("lock", member, at, group="g", held=held)


def terms(later):
    looks = ((0, 1), (200, later), (201, later))
    return [each for at, term in looks for each in op("terms", "suite", at, terms={"g": term})]


LOCKS = {
    "refused": (lock("a", 1) + lock("b", 2, held=()) + terms(1), False),
    "renewed": (lock("a", 1) + lock("a", 2) + terms(1), False),
    "given back": (lock("a", 1) + op("unlock", "a", 2, outcome=UNKNOWN) + lock("b", 3) + terms(1), False),
    "lapsed": (lock("a", 1) + lock("b", 100) + terms(1), False),
    "freed by a new leader": (lock("a", 1) + lock("b", 2) + terms(2), False),
    "given twice": (lock("a", 1) + lock("b", 2) + op("unlock", "a", 3) + terms(1), True),
    "given twice at once": (lock("a", 1) + lock("b", 1) + terms(1), True),
}


@pytest.mark.parametrize(("ops", "is_violation"), LOCKS.values(), ids=LOCKS)
def test_locks(ops, is_violation):
    assert bool(list(locks.two_holders(ops))) == is_violation
