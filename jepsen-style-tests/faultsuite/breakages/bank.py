"""Breakages of transactions."""

from faultsuite.breakages.breakage import Breakage
from mqcluster.protocol.transactions import ROLLED_BACK
from mqcluster.scheduler.state import transactions


def second_decision_wins():
    """A rollback overrules a commit."""
    decided = transactions._decided

    def overrule(halves, commits, rollbacks):
        states = decided(halves, commits, rollbacks).states
        return halves._replace(states=bytes(ROLLED_BACK if p in rollbacks else s for p, s in enumerate(states)))

    transactions._decided = overrule


BANK_BREAKAGES = (Breakage(second_decision_wins, "kill-leader", "first decision", faults=2),)
