"""The log command of quotas. Tags are stored in the log, so one is never reused."""

from typing import Annotated

from msgspec import Meta

from mqcluster.protocol.schema import UInt32, UInt63
from mqcluster.scheduler.state.applying import FEW_ROWS, Command


class Claim(Command[bool], tag=75):
    """Count a topic or a consumer group as a user's, unless it exists. The result is false if the user has too many."""

    bound = FEW_ROWS

    kind: Annotated[int, Meta(ge=0, le=1)]  # 0 for a topic, 1 for a group
    name: str
    user: str
    limit: UInt63
    lasts_ms: UInt32  # if nothing of that name exists by then, the claim lapses
