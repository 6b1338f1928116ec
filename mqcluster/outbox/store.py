"""The relay's view of an outbox table, through an SQLAlchemy engine."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from mqcluster.outbox.transactions import is_mysql
from mqcluster.relaying.relay import SQLITE_MISTAKES
from mqcluster.relaying.rows import Row

# No database chosen, an unknown column, access denied to a table or a column, and an unknown table.
_MYSQL_MISTAKES = (1046, 1054, 1142, 1143, 1146)
# The class of SQLSTATE for a missing table, column or privilege.
_POSTGRESQL_MISTAKES = "42"


class EngineStore:
    """The `Store` of a relay that is given an engine."""

    def __init__(self, engine: sa.Engine, table: sa.Table) -> None:
        self._engine = engine
        self._table = table
        self._has_connected = False

    def oldest(self, limit: int, except_topics: Collection[str]) -> dict[int, int]:
        columns = self._table.c
        query = sa.select(columns.id, sa.func.length(columns.body)).order_by(columns.id).limit(limit)
        if except_topics:
            query = query.where(self._exact_topic().not_in(except_topics))
        with self._connect() as connection:
            return {row_id: size_bytes for row_id, size_bytes in connection.execute(query)}  # noqa: C416

    def read(self, row_ids: Sequence[int]) -> list[Row]:
        columns = self._table.c
        query = sa.select(columns.id, columns.topic, columns.body, sa.cast(columns.options, sa.Text))
        with self._connect() as connection:
            return [Row(*row) for row in connection.execute(query.where(columns.id.in_(row_ids)).order_by(columns.id))]

    def delete(self, row_ids: Sequence[int]) -> None:
        with self._connect() as connection:
            connection.execute(self._table.delete().where(self._table.c.id.in_(row_ids)))
            connection.commit()

    def transient_cause(self, error: Exception) -> str | None:
        """A database error is transient, unless it shows a mistake in the address, the schema or the grants."""
        if isinstance(error, sa.exc.TimeoutError):
            return str(error)
        if isinstance(error, sa.exc.DBAPIError) and self._has_connected and not self._is_mistake(error):
            return str(error.orig)
        return None

    def _is_mistake(self, error: sa.exc.DBAPIError) -> bool:
        dialect = self._engine.dialect
        detail = error.orig.args[0] if error.orig is not None and error.orig.args else None
        if dialect.name == "sqlite":
            return getattr(error.orig, "sqlite_errorname", None) in SQLITE_MISTAKES
        if dialect.driver == "pg8000":  # it calls nearly everything a ProgrammingError
            return isinstance(detail, dict) and detail["C"].startswith(_POSTGRESQL_MISTAKES)
        if is_mysql(dialect):  # its drivers disagree on the classes, and one calls read-only a ProgrammingError
            return getattr(error.orig, "errno", detail) in _MYSQL_MISTAKES
        return isinstance(error, sa.exc.ProgrammingError)

    def _exact_topic(self) -> sa.ColumnElement[str]:
        """MySQL's usual collations ignore case."""
        if is_mysql(self._engine.dialect):
            return sa.cast(self._table.c.topic, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")
        return self._table.c.topic

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            self._has_connected = True
            try:
                if is_mysql(connection.dialect) and connection.get_isolation_level() == "READ UNCOMMITTED":
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")  # for this one only
                yield connection
            except sa.exc.DBAPIError:
                # After a failover, this connection may lead to a server that stays read-only.
                if connection.dialect.name != "sqlite":
                    connection.invalidate()
                raise
