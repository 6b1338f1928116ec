"""Messages that commit with the program's own database transaction, and handlers whose effect comes once.

It needs SQLAlchemy: install mqcluster with its `outbox` extra.
"""

import threading
from collections.abc import Sequence
from typing import Any, Unpack
from weakref import WeakKeyDictionary

try:
    import sqlalchemy as sa
except ModuleNotFoundError as missing:
    missing.add_note("mqcluster.outbox needs SQLAlchemy. Run: pip install sqlalchemy")
    raise

from mqcluster.blocking import Client
from mqcluster.client.message import Message
from mqcluster.client.producer.records import Body, SendOptions
from mqcluster.outbox.store import EngineStore
from mqcluster.outbox.transactions import TableAccess, Transactional
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration, to_seconds
from mqcluster.relaying.relay import Relay
from mqcluster.relaying.rows import handled_before_ms, inbox_keys, make_row

__all__ = ["Inbox", "Outbox"]

# A server's default may be a storage engine that cannot roll back.
_INNODB: dict[str, Any] = {"mysql_engine": "InnoDB", "mariadb_engine": "InnoDB"}


class Outbox:
    """A table of messages that wait to be sent. With your `metadata`, your migrations see it."""

    def __init__(self, metadata: sa.MetaData | None = None, *, name: str = "mqcluster_outbox") -> None:
        self.table = sa.Table(
            name,
            sa.MetaData() if metadata is None else metadata,
            sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
            sa.Column("topic", sa.String(127), nullable=False),
            sa.Column("body", sa.LargeBinary(MAX_BODY_BYTES), nullable=False),
            sa.Column("options", sa.JSON, nullable=False),
            # Otherwise SQLite gives a deleted row's id to the next, which a second relay would delete unsent.
            sqlite_autoincrement=True,
            **_INNODB,
        )
        # For `relay_once`, which must remember from call to call what has failed.
        self._relays: WeakKeyDictionary[sa.Engine, Relay] = WeakKeyDictionary()

    def create(self, bind: sa.Engine | sa.Connection) -> None:
        """Create the table, unless it exists."""
        _create(self.table, bind)

    def add(
        self,
        connection: Transactional,
        topic: str,
        body: Body,
        *,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        **options: Unpack[SendOptions],
    ) -> str:
        """Write a message in the connection's transaction, and return its deduplication key."""
        access = TableAccess(connection, self.table)
        row = make_row(topic, body, tag, keys, shard_key, options)
        access.require_transaction()
        access.execute(self.table.insert(), row._asdict())
        return str(row.options["dedup_key"])

    def relay(
        self, engine: sa.Engine, client: Client, *, stop: threading.Event | None = None, poll: Duration = 0.1
    ) -> None:
        """Send what is committed, until `stop` is set or the client is closed. It outlasts outages of either side.

        It raises what waiting will not cure. After `GroupReplaced`, call it again with a new client.
        """
        _check_relay_arguments(engine, client)
        Relay(stop).run(EngineStore(engine, self.table), client, to_seconds("poll", poll))

    def relay_once(self, engine: sa.Engine, client: Client) -> int:
        """Send some of the oldest rows, delete those that are stored, and return how many."""
        _check_relay_arguments(engine, client)
        relay = self._relays.setdefault(engine, Relay())
        return relay.run_once(EngineStore(engine, self.table), client)


class Inbox:
    """A table of the messages that each consumer group has handled."""

    def __init__(self, metadata: sa.MetaData | None = None, *, name: str = "mqcluster_inbox") -> None:
        self.table = sa.Table(
            name,
            sa.MetaData() if metadata is None else metadata,
            sa.Column("consumer_group", sa.String(127), primary_key=True),
            sa.Column("topic", sa.String(127), primary_key=True),
            sa.Column("message_key", sa.String(64), primary_key=True),
            sa.Column("handled_ms", sa.BigInteger, nullable=False, index=True),
            **_INNODB,
        )

    def create(self, bind: sa.Engine | sa.Connection) -> None:
        """Create the table, unless it exists."""
        _create(self.table, bind)

    def first_time(self, connection: Transactional, message: Message, *, group: str) -> bool:
        """Record the message in the connection's transaction. False means that it is a repeat: do nothing.

        Of two transactions that record one message at once, the later raises, and its retry gets False.
        """
        access = TableAccess(connection, self.table)
        keys = inbox_keys(message, group)
        access.require_transaction()
        names = {"consumer_group": group, "topic": message.topic}
        records = access.execute(sa.select(self.table).filter_by(**names).where(self.table.c.message_key.in_(keys)))
        # The database may have matched names that differ in case.
        if any(record.consumer_group == group and record.topic == message.topic for record in records.all()):
            return False
        handled_ms = current_clock().wall_ms()
        access.execute(self.table.insert(), {**names, "message_key": keys.current, "handled_ms": handled_ms})
        return True

    def prune(self, connection: Transactional, *, older_than: Duration) -> None:
        """Forget messages that were handled that long ago. A repeat of one would then count as new."""
        before_ms = handled_before_ms(older_than)
        TableAccess(connection, self.table).execute(self.table.delete().where(self.table.c.handled_ms < before_ms))


def _create(table: sa.Table, bind: object) -> None:
    if not isinstance(bind, sa.Engine | sa.Connection):
        raise InvalidRequest(
            f"{type(bind).__name__} is not an SQLAlchemy Engine or Connection. "
            "With an async connection, write: await connection.run_sync(outbox.create)"
        )
    table.create(bind, checkfirst=True)


def _check_relay_arguments(engine: object, client: object) -> None:
    if not isinstance(engine, sa.Engine) or engine.dialect.is_async or not isinstance(client, Client):
        raise InvalidRequest(
            "the relay needs a client of mqcluster.blocking, and an engine whose driver is not async, such as "
            "sqlite:// or postgresql+psycopg://."
        )
