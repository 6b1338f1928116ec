"""The checkers of transactions, on small histories with known anomalies."""

import pytest
from faultsuite.checkers.bank import OPENING_BALANCE
from faultsuite.children.ledger import amount_of
from faultsuite.history import FAILED, OK, UNKNOWN, Op, Placed
from faultsuite.workloads.bank import BankWorkload

VALUE = next(filter(amount_of, "abcdef"))


def call(kind, outcome=OK, error=None, at=1):
    return Op("w", "teller", kind, [VALUE], {}, at, at, outcome, error=error)


def end(copies, *, debits=None, credits=None, is_open=False):
    """By default the books agree with the topic."""
    debits, credits = (min(copies, 1) if count is None else count for count in (debits, credits))
    audit = {
        "balances": [OPENING_BALANCE - debits * amount_of(VALUE), credits * amount_of(VALUE)],
        "debited": [VALUE] * debits,
        "credited": [VALUE] * credits,
        "open": [VALUE] * is_open,
    }
    final = Op("w", "reader", "final-read", [], {}, 5, 5, OK, [Placed(VALUE, "g/0", n, VALUE) for n in range(copies)])
    return [Op("w", "suite", "audit", details=audit), final, Op("w", "suite", "end")]


HALF = call("send")
COMMIT = call("commit")
ROLLBACK = call("rollback")
IN_DOUBT = [HALF, call("commit", UNKNOWN), call("rollback", UNKNOWN)]

HISTORIES = {
    "committed": ([HALF, COMMIT, COMMIT, call("rollback", FAILED, "Conflict: committed"), *end(1)], []),
    "rolled back": ([HALF, ROLLBACK, call("commit", FAILED, "Conflict: rolled back"), *end(0)], []),
    "in doubt, and visible": ([*IN_DOUBT, *end(1)], []),
    "in doubt, and not": ([*IN_DOUBT, *end(0)], []),
    "a refused rollback says nothing": ([HALF, call("rollback", FAILED, "Unavailable"), ROLLBACK, *end(0)], []),
    "debited only": ([*IN_DOUBT, *end(0, debits=1)], ["conserved"]),
    "credited only": ([*IN_DOUBT, *end(1, debits=0)], ["conserved"]),
    "credited twice": ([HALF, COMMIT, *end(1, credits=2)], ["conserved"]),
    "both decisions succeed": ([HALF, COMMIT, ROLLBACK, *end(1)], ["first_decision"]),
    "a repeat is refused": ([HALF, COMMIT, call("commit", FAILED, "Conflict"), *end(1)], ["first_decision"]),
    "forgotten": ([HALF, COMMIT, call("rollback", FAILED, "NotFound"), *end(1)], ["first_decision"]),
    "rolled back and visible": ([*IN_DOUBT, ROLLBACK, *end(1)], ["visible"]),
    "committed and not visible": ([*IN_DOUBT, COMMIT, *end(0)], ["visible"]),
    "visible before its commit": ([HALF, call("commit", at=6), *end(1)], ["visible"]),
    "a half message is lost": ([HALF, *end(0)], ["visible"]),
    "visible twice": ([HALF, COMMIT, *end(2)], ["duplicated"]),
    "a refused half is visible": ([call("send", FAILED), COMMIT, *end(1)], ["phantom"]),
    "left open": ([HALF, *end(0, is_open=True)], ["left_open"]),
}


@pytest.mark.parametrize(("ops", "checkers"), HISTORIES.values(), ids=HISTORIES)
def test_bank_history(ops, checkers):
    assert [checker.__name__ for checker in BankWorkload.checkers if list(checker(ops))] == checkers
