"""The rights that a request can need, and that a user can be granted."""

import enum
from typing import Final

# The pattern for all topics. No other pattern matches this text, so it also serves to ask for a right on all of them.
EVERY_TOPIC: Final = "*"


class Right(enum.StrEnum):
    """What a user must have been granted to make a request."""

    LOGIN = "login"  # nothing but a valid secret
    ANY = "any"  # any one of the next three
    PRODUCE = "produce"
    CONSUME = "consume"
    ADMIN = "admin"  # it includes the two before it
    PEERS = "peers"  # only brokers have it


GRANTABLE_RIGHTS = (Right.PRODUCE, Right.CONSUME, Right.ADMIN)
