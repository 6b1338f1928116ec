"""Breakages of the operator's requests about dead letters."""

import secrets

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.handlers.groups import GroupHandlers


def redrive_starts_again():
    """A leader takes the client's repeat of a redrive for a new request."""
    redrive = GroupHandlers.redrive

    async def redrive_anew(self, group, only, token):
        return await redrive(self, group, only, secrets.token_hex(16))

    GroupHandlers.redrive = redrive_anew


REDRIVE_BREAKAGES = (
    Breakage(
        redrive_starts_again,
        "interrupt-redrive",
        "acted once",
        faults=2,
        also_caught_by=("acted on others", "miscounted"),
    ),
)
