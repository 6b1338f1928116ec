"""Breakages of the operator's requests about dead letters."""

import secrets
from functools import wraps

from msgspec.structs import replace

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.handlers.groups import GroupHandlers


def redrive_starts_again():
    """A leader takes the client's repeat of a redrive for a new request."""
    redrive = GroupHandlers.redrive

    @wraps(redrive)
    async def redrive_anew(self, request, exchange):
        return await redrive(self, replace(request, token=secrets.token_hex(16)), exchange)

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
