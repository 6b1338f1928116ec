"""The relay, which sends an outbox's rows and deletes them. It reaches the database only through a `Store`."""

import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Protocol

from mqcluster.blocking import Client, Pending
from mqcluster.protocol.errors import AccessDenied, Error, GroupReplaced, InvalidRequest, ProtocolError
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.clock import current_clock
from mqcluster.relaying.holds import Holds
from mqcluster.relaying.rows import Row, send_arguments

logger = logging.getLogger("mqcluster.outbox")

_PAGE_ROWS = 400
_PAGE_BYTES = 16 * MIB
_RETRY_S = 2.0
_REMIND_S = 60.0
# SQLite's errors that waiting will not cure: a missing table or column, and a file that is no database.
SQLITE_MISTAKES = ("SQLITE_ERROR", "SQLITE_NOTADB")


class Store(Protocol):
    """An outbox table. Each call is a transaction of its own, and sees only what is committed."""

    def oldest(self, limit: int, except_topics: Collection[str]) -> dict[int, int]:
        """Return the lowest ids in order, each with its body's size. The case of a topic's name matters."""

    def read(self, row_ids: Sequence[int]) -> list[Row]:
        """Return those of the rows that are still there, in order of id."""

    def delete(self, row_ids: Sequence[int]) -> None:
        """Delete those of the rows that are still there."""

    def transient_cause(self, error: Exception) -> str | None:
        """Describe an error of the calls above that waiting may cure. For any other, return None."""


class Outage:
    """Logs a failure when it begins, now and then while it lasts, and when it ends."""

    def __init__(self, failing: str, recovered: str) -> None:
        self._clock = current_clock()
        self._failing = failing
        self._recovered = recovered
        self._began_at: float | None = None
        self._logged_at = 0.0

    def failed(self, cause: object) -> None:
        now = self._clock.monotonic()
        if self._began_at is None:
            logger.warning("%s: %s", self._failing, cause)
            self._began_at = self._logged_at = now
        elif now - self._logged_at >= _REMIND_S:
            logger.warning("%s (for %.0f s now): %s", self._failing, now - self._began_at, cause)
            self._logged_at = now

    def ended(self) -> None:
        if self._began_at is not None:
            # A warning too, so that a log that shows the beginning shows the end.
            logger.warning("%s, after %.0f s", self._recovered, self._clock.monotonic() - self._began_at)
            self._began_at = None


class Relay:
    """Moves one table's rows to the brokers, and remembers from round to round what has failed.

    It keeps no position, so a row that commits after one with a higher id is found in the next round.
    It takes no lock: relays that race send the same rows in the same order, and the broker drops the repeats.
    """

    def __init__(self, stop: threading.Event | None = None) -> None:
        self._clock = current_clock()
        self._round_lock = threading.Lock()
        self._stop = stop or threading.Event()
        self._holds = Holds(_RETRY_S)
        self._paused_until: dict[str, float] = {}  # for each topic that has failed, when to try it again
        self._topic_outages: dict[str, Outage] = {}
        self._undeleted: set[Row] = set()  # these are stored, and need not be sent again while deleting fails

    def run(self, store: Store, client: Client, poll_s: float) -> None:
        """Relay until it is stopped or the client is closed. It raises an error that waiting will not cure."""
        outage = Outage("cannot use the outbox's database, and will try again", "the outbox's database works again")
        while True:
            held_before = len(self._holds)
            try:
                progressed = self.run_once(store, client) > 0 or len(self._holds) > held_before
            except Exception as error:
                if (cause := store.transient_cause(error)) is None:
                    raise
                outage.failed(cause)
                pause_s = _RETRY_S
            else:
                outage.ended()
                pause_s = 0 if progressed else poll_s
            if self._stop.wait(pause_s) or client.closed:
                return

    def run_once(self, store: Store, client: Client) -> int:
        """Send some of the oldest rows, delete those that are stored, and return how many."""
        with self._round_lock:
            return self._run_round(store, client)

    def _run_round(self, store: Store, client: Client) -> int:
        page = self._next_page(store)
        # Whole rows are compared, since a database that has failed over may give an id out again.
        self._undeleted.intersection_update(page)
        by_topic = defaultdict(list)
        for row in page:
            if row not in self._undeleted:
                by_topic[row.topic].append(row)
        for topic, rows in by_topic.items():
            self._send_topic(client, topic, rows)
            if self._stop.is_set() and topic in self._paused_until:
                break  # each further topic might take as long to fail
        stored_ids = sorted(row.id for row in self._undeleted)
        if stored_ids:
            store.delete(stored_ids)
            self._undeleted.clear()
        return len(stored_ids)

    def _next_page(self, store: Store) -> list[Row]:
        now = self._clock.monotonic()
        self._paused_until = {topic: until for topic, until in self._paused_until.items() if until > now}
        sizes = store.oldest(len(self._holds) + _PAGE_ROWS, except_topics=list(self._paused_until))
        row_ids: list[int] = []
        total_bytes = 0
        for row_id in self._holds.choose(list(sizes))[:_PAGE_ROWS]:
            total_bytes += sizes[row_id]
            if row_ids and total_bytes > _PAGE_BYTES:
                break
            row_ids.append(row_id)
        return store.read(row_ids) if row_ids else []

    def _send_topic(self, client: Client, topic: str, rows: list[Row]) -> None:
        """A failure that is no one row's fault pauses the topic, while other topics go on."""
        began_at = self._clock.monotonic()
        try:
            try:
                self._send_together(client, [row for row in rows if not self._holds.must_wait(row)])
            except InvalidRequest:  # it does not say which row is at fault
                self._send_singly(client, [row for row in rows if row not in self._undeleted])
        except Error as error:
            if _needs_new_client(client, error):
                raise
            self._pause_topic(topic, error, self._clock.monotonic() - began_at)
        else:
            if topic in self._topic_outages:
                self._topic_outages.pop(topic).ended()

    def _send_together(self, client: Client, rows: list[Row]) -> None:
        """A failure stops all the rows behind it."""
        handles: list[Pending] = []
        try:
            with client.producer() as producer:
                for row in rows:
                    handles.append(producer.put(row.topic, row.body, **send_arguments(row)))
        finally:
            for row, handle in zip(rows, handles, strict=False):
                if handle.done and handle.error is None:
                    self._note_stored(row)

    def _send_singly(self, client: Client, rows: list[Row]) -> None:
        for row in rows:
            if self._holds.must_wait(row):
                continue
            try:
                client.send(row.topic, row.body, **send_arguments(row))
            except InvalidRequest as error:
                if self._holds.refused(row, str(error)):
                    logger.error(
                        "the outbox's row %d for topic %r is refused: %s It stays, with any later rows of its shard "
                        "key, until it can be sent or you correct or delete it. Other rows go on.",
                        row.id,
                        row.topic,
                        error,
                    )
            else:
                self._note_stored(row)

    def _note_stored(self, row: Row) -> None:
        self._undeleted.add(row)
        if self._holds.sent(row):
            logger.warning("the outbox's row %d for topic %r, which was refused, is now sent", row.id, row.topic)

    def _pause_topic(self, topic: str, error: Error, spent_s: float) -> None:
        if topic not in self._topic_outages:
            self._topic_outages[topic] = Outage(
                f"the outbox's rows for topic {topic!r} stay, and will be tried again",
                f"the outbox's rows for topic {topic!r} are being sent again",
            )
        self._topic_outages[topic].failed(error)
        # The time spent failing does not count as the others' pause, or two slow failures would starve all topics.
        self._paused_until = {other: until + spent_s for other, until in self._paused_until.items()}
        self._paused_until[topic] = self._clock.monotonic() + _RETRY_S


def _needs_new_client(client: Client, error: Error) -> bool:
    if isinstance(error, AccessDenied):
        # It may lack only the right to one topic. Whoever is let in at all may ask for the status.
        try:
            client.admin.status()
        except Error as second_error:
            return isinstance(second_error, AccessDenied)
    return isinstance(error, GroupReplaced | ProtocolError)
