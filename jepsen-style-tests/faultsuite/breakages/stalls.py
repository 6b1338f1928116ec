"""Breakages of how clients watch their connections."""

from unittest import mock

from faultsuite.breakages.breakage import Breakage
from mqcluster.protocol.net import handshake


def silence_unnoticed():
    """A client keeps a connection for as long as it is open."""

    async def never_look(connection):
        pass

    return mock.patch.object(handshake, "close_when_silent", never_look)


STALL_BREAKAGES = (Breakage(silence_unnoticed, "stall-links", "stalled", in_clients=True),)
