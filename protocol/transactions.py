"""The states of a transaction, and what a producer or an operator may ask of one."""

from typing import Final

UNDECIDED: Final = 0
COMMITTED: Final = 1
ROLLED_BACK: Final = 2
PARKED: Final = 3
# Results that are not states.
FORGOTTEN: Final = 4  # there is no such transaction, or its decision is no longer remembered
NOT_DUE: Final = 8  # in a check, a message whose own check is not due yet

# A verdict's action is `COMMITTED`, `ROLLED_BACK`, or one of these.
UNKNOWN: Final = 6
RESUME: Final = 7
# RocketMQ's clients answer a check even while the local work is running, and are not told if their commit then
# comes too late. So their gateway has two more. Neither is ever written to the log.
ROLL_BACK_IF_ENDED: Final = 9  # a checker said so. It stands once the local work has ended, or has had its time
ENDED: Final = 10  # the local work has ended without a decision

STATE_NAMES = {UNDECIDED: "undecided", COMMITTED: "committed", ROLLED_BACK: "rolled back", PARKED: "parked"}

LOCAL_WORK_MS = 600_000  # the time that a RocketMQ producer's local work gets
DECISION_MEMORY_MS = 3_600_000
MAX_VERDICTS_PER_REQUEST = 1024
# A half batch is one row, which each verdict and each check goes through whole.
MAX_HALF_BATCH_MESSAGES = 4096
