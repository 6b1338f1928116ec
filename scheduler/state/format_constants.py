"""The constants that are part of the data format. NONE OF THEM MAY EVER CHANGE.

They look like tuning, but each decides what an entry does to the state. Brokers of different versions apply the same
log, and a new version applies what an old one wrote. With another value, replicas would differ. To get other behaviour,
give the command a new field whose default is the value here, and let the leader fill it in.
"""

from typing import Final

_SECOND_MS = 1000
_MINUTE_MS = 60 * _SECOND_MS
_HOUR_MS = 60 * _MINUTE_MS

# How long rows are remembered.
PRODUCER_MEMORY_MS: Final = _HOUR_MS  # after its last send
CANCEL_MEMORY_MS: Final = _HOUR_MS
DECISION_MEMORY_MS: Final = _HOUR_MS
REQUEST_TOKEN_MEMORY_MS: Final = _HOUR_MS
SEND_BACK_TOKEN_MEMORY_MS: Final = 10 * _MINUTE_MS
# For this long, a deleted consumer group or topic is not copied back from a broker group that still has it.
DELETION_MEMORY_MS: Final = 30 * 24 * _HOUR_MS

# How much work one command does.
ROWS_PER_SWEEP: Final = 500  # the default of `Expire.max_rows`
TRIM_WORK: Final = 128  # the default of `TrimQueues.max_work`
ORPHANS_PER_SWEEP: Final = 2000  # the rows that are looked at, at a time, after a topic is deleted
ORPHANS_PER_STEP: Final = 250  # the same, in entries that are newer than 0.1.0
SUBSCRIPTIONS_PER_SWEEP: Final = 64  # how many of a deleted topic's subscriptions are deleted at a time
SCHEDULES_PER_SWEEP: Final = 256  # the same for its recurring messages

# How many of a producer's results are remembered.
SEND_WINDOW: Final = 64
# The most queues whose end offsets are remembered when a topic is deleted.
TOMBSTONE_QUEUES: Final = 1024

# The log is dated in stretches. One starts at a record, and ends once it spans this much time or size.
STRETCH_MS: Final = 1000
STRETCH_BYTES: Final = 64 * 1024

# How deduplication keys are stored. A page ends once it has this many keys, or this many runs of them.
DEDUP_PAGE_KEYS: Final = 64
DEDUP_PAGE_RUNS: Final = 8
DEDUP_BUCKETS: Final = 32768

# How the acknowledgements of a stream are divided into rows. A node's entries are its bounds, retries and children.
ACK_NODE_MOST_ENTRIES: Final = 512
ACK_NODE_MOST_CHILDREN: Final = 128
ACK_NODE_FEW_ENTRIES: Final = 64  # a child with no more goes back into its parent, if that is then at most half full
ACK_NODE_SMALLEST_AREA_BITS: Final = 9
ACK_NODE_AREA_BITS_STEP: Final = 6  # so a node is divided into about 64 areas

# A sorted batch starts with this many bytes for the due time of each message.
DUE_TIME_BYTES: Final = 8

# What holds until an operator sets something else.
_UP_TO_HALF_AN_HOUR_MS = (
    *(seconds * _SECOND_MS for seconds in (1, 5, 10, 30)),
    *(minutes * _MINUTE_MS for minutes in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 30)),
)
DEFAULT_LEVELS_MS: Final = (*_UP_TO_HALF_AN_HOUR_MS, _HOUR_MS, 2 * _HOUR_MS)
DEFAULT_RETRY_DELAYS_MS: Final = (*_UP_TO_HALF_AN_HOUR_MS, 2 * _HOUR_MS)
DEFAULT_MAX_RETRIES: Final = 16

# The topics that applying creates for a RocketMQ consumer group are named by these and the group's name.
RETRY_TOPIC_PREFIX: Final = "%RETRY%"
DEAD_LETTER_TOPIC_PREFIX: Final = "%DLQ%"
SENT_BACK_ERROR: Final = "the consumer sent it back"  # the default of `SendBack.error`
