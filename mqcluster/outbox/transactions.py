"""Joining the program's SQLAlchemy transaction, and making sure that the database really has one.

SQLAlchemy reports a transaction under AUTOCOMMIT too, and a driver can be put in that mode behind its back. So
the driver or the server is asked.
"""

from typing import Any
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from mqcluster.protocol.errors import InvalidRequest

Transactional = sa.Connection | Session | scoped_session[Any]

_STORAGE_ENGINE_WITHOUT_ROLLBACK = sa.text(
    "SELECT t.engine FROM information_schema.tables t JOIN information_schema.engines e ON e.engine = t.engine "
    "WHERE t.table_schema = COALESCE(:schema, DATABASE()) AND t.table_name = :name AND e.transactions = 'NO'"
)

# SQLite transactions in which a savepoint was made under autocommit. Releasing that savepoint commits.
_only_savepoints: WeakSet[sa.RootTransaction] = WeakSet()


class TableAccess:
    """Runs statements on one table, in the transaction of the program's connection or session."""

    def __init__(self, owner: Transactional, table: sa.Table) -> None:
        if isinstance(owner, scoped_session):
            owner = owner()
        if not isinstance(owner, sa.Connection | Session):
            raise InvalidRequest(
                f"{type(owner).__name__} is not an SQLAlchemy Connection or Session. Give the one that has your "
                "transaction. With an async one, pass this method to its run_sync, as in: "
                "await session.run_sync(outbox.add, topic, body)"
            )
        self._owner = owner
        self._table = table
        self._bind_arguments = _bind_arguments(owner, table) if isinstance(owner, Session) else {}

    def execute(self, statement: sa.Executable, parameters: dict[str, Any] | None = None) -> sa.Result[Any]:
        if isinstance(self._owner, Session):
            return self._owner.execute(statement, parameters, bind_arguments=dict(self._bind_arguments))
        return self._owner.execute(statement, parameters)

    def require_transaction(self) -> None:
        """Raise unless a rollback would undo a write to the table."""
        connection = self._owner
        if isinstance(connection, Session):
            connection = connection.connection(bind_arguments=dict(self._bind_arguments))
        if not connection.in_transaction():
            connection.begin()  # as its first statement would. The program may send BEGIN on this event.
        if _commits_each_statement(connection):
            raise InvalidRequest(
                f"the connection is in autocommit mode, so a row of {self._table.name} could not commit or roll back "
                "with your other changes. Nothing was written to it. Use an engine or a connection without "
                "isolation_level='AUTOCOMMIT', and without the driver's or the server's own autocommit setting."
            )
        if is_mysql(connection.dialect):
            _check_storage_engine(connection, self._table)


def is_mysql(dialect: sa.Dialect) -> bool:
    return dialect.name in ("mysql", "mariadb")


def _bind_arguments(session: Session, table: sa.Table) -> dict[str, Any]:
    """Choose the table's database. A session's `binds` usually name mapped classes, and the table has none."""
    # SQLAlchemy 2.0 keeps them private.
    binds = session.binds if hasattr(session, "binds") else vars(session)["_Session__binds"]
    if table not in binds:
        for key, bind in binds.items():
            if isinstance(key, type) and vars(key).get("metadata") is table.metadata:  # its declarative base
                return {"bind": bind}
    as_a_write = {"clause": table.insert()}  # a session that sends reads to a replica must not send ours there
    try:
        session.get_bind(clause=as_a_write["clause"])
    except sa.exc.UnboundExecutionError:
        if len(databases := set(binds.values())) == 1:
            return {"bind": databases.pop()}
        raise InvalidRequest(
            f"the session does not say which database has {table.name}. Add the table to its binds, as in "
            "Session(binds={Base: engine, outbox.table: engine}), with the engine that has your other changes."
        ) from None
    return as_a_write


def _commits_each_statement(connection: sa.Connection) -> bool:
    if connection.dialect.name == "sqlite":
        if _sqlite_driver(connection).in_transaction:
            return connection.get_transaction() in _only_savepoints
        return _sqlite_autocommits(connection)
    if is_mysql(connection.dialect):
        autocommit = bool(connection.exec_driver_sql("SELECT @@autocommit").scalar())
    else:
        autocommit = getattr(connection.connection.dbapi_connection, "autocommit", False) is True
    return autocommit and not _has_begun_by_hand(connection)


def _has_begun_by_hand(connection: sa.Connection) -> bool:
    """Under autocommit, a savepoint outlasts its own statement only if the program has sent BEGIN itself."""
    try:
        connection.exec_driver_sql("SAVEPOINT mqcluster_probe")
        connection.exec_driver_sql("RELEASE SAVEPOINT mqcluster_probe")
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        return False
    return True


def _check_storage_engine(connection: sa.Connection, table: sa.Table) -> None:
    """MyISAM and its like ignore a rollback. A table is looked up once for each connection to the server."""
    checked = connection.info.setdefault("mqcluster_checked_tables", set())
    if table.fullname in checked:
        return
    if storage := connection.scalar(_STORAGE_ENGINE_WITHOUT_ROLLBACK, {"schema": table.schema, "name": table.name}):
        raise InvalidRequest(
            f"{table.name} is a {storage} table, which cannot roll back. Nothing was written to it. "
            f"Run: ALTER TABLE {table.fullname} ENGINE=InnoDB"
        )
    checked.add(table.fullname)


def _sqlite_driver(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


def _sqlite_autocommits(connection: sa.Connection) -> bool:
    """Outside a transaction, tell whether the driver would not begin one for a write."""
    driver = _sqlite_driver(connection)
    if driver.isolation_level is None:
        return True
    if not connection.dialect.is_async:
        return getattr(driver, "autocommit", None) is True  # Python 3.12 added it
    # aiosqlite hides that attribute. It shows in that commit() does nothing.
    connection.exec_driver_sql("BEGIN")
    connection.connection.commit()
    if ignores_commit := bool(driver.in_transaction):
        connection.exec_driver_sql("COMMIT")
    return ignores_commit


@sa.event.listens_for(sa.Engine, "savepoint")
def _begin_before_savepoint(connection: sa.Connection, name: str | None) -> None:
    """Python's sqlite3 sends BEGIN before a write, but not before SAVEPOINT, whose release then commits.

    This listens to every engine, since that release may come before the outbox has seen the connection.
    """
    if connection.dialect.name != "sqlite" or (driver := _sqlite_driver(connection)).in_transaction:
        return
    if not _sqlite_autocommits(connection):
        connection.exec_driver_sql(f"BEGIN {driver.isolation_level}")  # such as IMMEDIATE, or nothing
    elif (transaction := connection.get_transaction()) is not None:
        _only_savepoints.add(transaction)
