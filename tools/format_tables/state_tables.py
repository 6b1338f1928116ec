"""The tables of the state store. A row's type comes from the code, but a key is packed by hand, so it is told here."""

from typing import Any, NamedTuple
from unittest.mock import Mock

from mqcluster.cluster.state.machine import Machine
from mqcluster.storage.records import Mark, StoredConfiguration


class TableText(NamedTuple):
    """What the page says of one table."""

    key: str  # what follows the prefix; empty for a table of one row
    holds: str


# The store and Raft keep these rows themselves, outside the state machine.
_OTHER_ROW_TYPES = {b"\0applied": Mark, b"\0front": int, b"mroster": StoredConfiguration, b"medition": int, b"G": int}

TABLES_BY_SUBJECT = {
    "The log and the group": {
        b"\0applied": TableText("", "The checkpoint: the last entry whose changes are in the store"),
        b"\0front": TableText("", "The log start. Without the row it is 0"),
        b"G": TableText("address u64", "The end of the gap in the log that starts there"),
        b"mroster": TableText("", "The newest applied [configuration](formats.md#configurations)"),
        b"medition": TableText("", "The feature level in use. Less than 2, or no row, means 2"),
        b"i": TableText("address u64", "The time in ms of the stretch of the log that starts there"),
        b"j": TableText("", "The newest stretch"),
        b"u": TableText("address u64", "The dead letter or relocated row whose bytes lie there. It may outlive that"),
        b"x": TableText(
            "time u64, a table's byte, a key",
            "When to see whether that row can be forgotten. For `r` and `O`: where the search for the rows of deleted "
            "topics goes on. For `T`: a deleted topic that has subscriptions left. For `C`: one with schedules left. "
            "For `D`: a page in `Dp`",
        ),
        b"R": TableText("command's tag u8, token", "The result of an operator's request, for its repeats"),
    },
    "Recurring messages": {
        b"Cr": TableText("name", "A schedule's times, and how far it has come"),
        b"Cp": TableText("name", "The message that it sends"),
        b"Cd": TableText("next time u64, name", "Its name, unless it has no more times"),
        b"Ct": TableText("topic id u32, name", "Its name"),
        b"Cu": TableText("user", "The bytes a second of all the schedules that this user added"),
        b"Cn": TableText("", "How many schedules have rows, with those of deleted topics"),
    },
    "Topics and queues": {
        b"t": TableText("topic", "A topic that has queues in this broker group"),
        b"I": TableText("topic id u32", "Its name"),
        b"U": TableText("topic", "Its layout and retention. This broker group's name is stored as empty text"),
        b"ntopic": TableText("", "The last id that a topic or a subscription was given"),
        b"nlayouts": TableText("", "How often a layout was replaced or deleted"),
        b"z": TableText("topic or subscription id u32", "That it has not been deleted"),
        b"e": TableText("id u32, queue u16", "A queue's offsets and running total. Without the row all are 0"),
        b"q": TableText("id u32, queue u16, the offset after the batch u64", "A batch in a queue"),
        b"b": TableText("record's address u64, id u32, queue u16", "That the queue's oldest batch is in that record"),
        b"K": TableText("topic id u32", "That it is being shrunk, and nothing has come in the way"),
        b"Q": TableText("topic id u32, queue u16", "When the queue was last added or taken away"),
        b"B": TableText("topic id u32, queue u16", "How far a trim has come in checking the queue's readers"),
    },
    "Producers": {
        b"p": TableText("producer id u64", "Its last sequence number, and the results that it may ask for again"),
        b"Dp": TableText("page u40", "Some deduplication keys, each as 16 bytes of BLAKE2s of topic id u32 and key"),
        b"Dh": TableText("", "Which of those pages is open, and which have expired"),
        b"Db": TableText(
            "bucket u16",
            "Page u40 and bytes 2 to 4 of the hash, for each key whose hash starts with the bucket's 15 bits. "
            "It is written when a page with its number, modulo `DEDUP_BUCKETS`, ends",
        ),
        b"k": TableText("topic id u32, key", "A RocketMQ send-back's token, or a deduplication key of data format 1"),
    },
    "Timers": {
        b"r": TableText("last message's position u64", "A batch with messages that wait"),
        b"d": TableText("lane u16, due time u64, position u64", "For each such batch's next message, its key in `r`"),
        b"c": TableText("position u64", "The due time of a cancelled message"),
        b"A": TableText("position u64", "For a delayed transactional message, the position of its copy in `r`"),
        b"o": TableText("lane u16", "How many of a lane's timers have been released, and how many wait"),
        b"sversion": TableText("", "The schedule's version, which a release must name"),
        b"slevels": TableText("", "The delay levels in ms. Without the row, `DEFAULT_LEVELS_MS`"),
        b"slevel changes": TableText("", "How often they were set"),
        b"slevel stamp": TableText("", "When an operator last changed them"),
        b"slevel reports": TableText("", "Each broker's address, and the levels that it is configured with"),
    },
    "Transactions": {
        b"h": TableText("last message's position u64", "A batch of half messages"),
        b"H": TableText("producer group, 0, next check u64, key in `h`", "That it has an undecided message"),
        b"O": TableText("key in `h`", "That it has an undecided or parked message"),
    },
    "Consumer groups": {
        b"g": TableText("group", "A consumer group"),
        b"f": TableText("subscription id u32", "A subscription"),
        b"F": TableText("group, 0, topic, 0, broadcast member or nothing", "Its id"),
        b"T": TableText("topic id u32, subscription id u32", "That it reads this topic"),
        b"w": TableText("subscription id u32, queue u16", "The queue's epoch, and its lock"),
        b"M": TableText("subscription id u32, member id", "That the member may hold messages"),
        b"a": TableText("subscription id u32, stream u16", "What is acknowledged, besides all that retention dropped"),
        b"N": TableText("key in `a`, first offset u64, 63 less the area's bits u8", "The same, for a child's area"),
        b"y": TableText("subscription id u32", "How many retries it has ever had"),
        b"l": TableText("subscription id u32, position u64", "A dead letter"),
        b"L": TableText("subscription id u32", "How many dead letters it has"),
        b"Lround": TableText("", "How many redrives have begun"),
        b"Vg": TableText("group", "When its settings were changed, or it was deleted"),
        b"Vf": TableText("subscription id u32", "When its filter and its start were changed"),
        b"Vm": TableText("group, 0, broadcast member", "When a member of this name was last removed"),
        b"Vt": TableText("topic", "When a topic of this name was last deleted"),
        b"P": TableText("topic", "That RocketMQ's consumers have read it, and where the last deleted one ended"),
        b"S": TableText(
            "topic id u32, source's id u32", "That a retry or dead-letter topic has copies from that topic"
        ),
    },
    "Quotas": {
        b"W": TableText("0 and a topic, or 1 and a group", "The user whose quota it counts against"),
        b"X": TableText("0 for topics or 1 for groups, user", "How many count against that user's quota"),
    },
}


def row_types() -> dict[bytes, Any]:
    """Return each table's type of row, by prefix. It builds a state machine, and notes which tables that opens."""
    store = Mock()
    Machine(store)
    calls = [*store.table.call_args_list, *store.cell.call_args_list]
    found = _OTHER_ROW_TYPES | {call.args[0]: call.args[1] for call in calls}
    described = {prefix for tables in TABLES_BY_SUBJECT.values() for prefix in tables}
    if described != found.keys():
        raise LookupError(f"add or remove the tables {sorted(described ^ found.keys())} in {__file__}")
    return found
