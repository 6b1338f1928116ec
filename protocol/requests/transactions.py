"""The requests that decide transactions, check back on them and list them."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress
from mqcluster.protocol.requests.base import Done, Request, Rows
from mqcluster.protocol.schema import Struct, UInt63
from mqcluster.protocol.transactions import MAX_VERDICTS_PER_REQUEST


class Verdict(Struct):
    """What a producer or an operator asks of one transaction."""

    transaction_id: LogAddress
    action: UInt63  # one of those in `protocol/transactions.py`
    checks_seen: UInt63


class DecideTransactions(Request[Rows[int]], tag=50):
    """Commit, roll back or resume transactions. The reply is each one's state after its verdict."""

    right = Right.PRODUCE
    writes = True

    verdicts: Annotated[tuple[Verdict, ...], Meta(max_length=MAX_VERDICTS_PER_REQUEST)]


class HalfBatchHeader(NamedTuple):
    """Describes one batch of half messages. The batches' payloads follow each other in the reply's blob."""

    producer_group: str
    topic: str
    queue: int
    first_id: int
    stored_ms: int
    states: bytes  # one for each message
    checks: bytes  # for each message, how many checks were answered with "unknown"
    columns_bytes: int
    size_bytes: int


class PollChecks(Request[Rows[HalfBatchHeader]], tag=51):
    """Wait for transactions that are due for a check. Asking again says that the checker's last page is answered."""

    right = Right.PRODUCE

    producer_group: str
    checker: str


class EndChecks(Request[Done], tag=53):
    """Give back the checks that a checker has not answered."""

    right = Right.PRODUCE

    checker: str


class ListTransactions(Request[Rows[HalfBatchHeader]], tag=52):
    """Ask for a page of the transactions that have no decision. An empty page is the last."""

    right = Right.ADMIN
    traffic = Traffic.READ

    from_id: LogAddress
