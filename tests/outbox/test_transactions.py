"""The outbox and the inbox write in a real transaction, on the right database, or not at all."""

import sys
from hashlib import sha256

import pytest
import sqlalchemy as sa
from outbox.helpers import add, count_rows, delivered, execute, only_on
from sqlalchemy.orm import DeclarativeBase, Session, scoped_session, sessionmaker

import mqcluster
from mqcluster.outbox import Inbox, Outbox


def write_both(connection, outbox, inbox):
    assert inbox.first_time(connection, delivered(), group="g")
    outbox.add(connection, "t", b"")


def counts(engine, outbox, inbox):
    return [count_rows(engine, outbox.table), count_rows(engine, inbox.table)]


def assert_refused(connection, outbox, inbox, match="autocommit"):
    with pytest.raises(mqcluster.InvalidRequest, match=match):
        outbox.add(connection, "t", b"")
    with pytest.raises(mqcluster.InvalidRequest, match=match):
        inbox.first_time(connection, delivered(), group="g")


def driver_autocommit(engine):
    return {"isolation_level": None} if engine.name == "sqlite" else {"autocommit": True}


@pytest.mark.parametrize("where", ["engine", "options", "connection", "session", "driver"])
def test_autocommit_is_refused_however_it_is_set(engine, other_engine, outbox, inbox, where):
    autocommit = {"isolation_level": "AUTOCOMMIT"}
    connect = {
        "engine": lambda: other_engine(**autocommit).begin(),
        "options": lambda: engine.execution_options(**autocommit).begin(),
        "connection": lambda: engine.connect().execution_options(**autocommit),
        "session": lambda: Session(other_engine(execution_options=autocommit)),
        "driver": lambda: other_engine(connect_args=driver_autocommit(engine)).begin(),
    }[where]
    with connect() as connection:
        assert_refused(connection, outbox, inbox)
        inbox.prune(connection, older_than=0)  # this needs no transaction
    assert counts(engine, outbox, inbox) == [0, 0]


@only_on("mariadb")
def test_autocommit_that_a_statement_set_is_refused(engine, outbox, inbox):
    with engine.connect() as connection:
        connection.exec_driver_sql("SET autocommit = 1")
        assert_refused(connection, outbox, inbox)


@only_on("sqlite")
@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has this setting from Python 3.12")
def test_sqlites_own_autocommit_setting_is_heeded(engine, other_engine, outbox, inbox):
    with other_engine(connect_args={"autocommit": True}).begin() as connection:
        assert_refused(connection, outbox, inbox)
        with connection.begin_nested():
            assert_refused(connection, outbox, inbox)
    with other_engine(connect_args={"autocommit": False}).connect() as connection, connection.begin_nested():
        write_both(connection, outbox, inbox)
    assert counts(engine, outbox, inbox) == [0, 0]


@only_on("sqlite")
def test_a_savepoint_does_not_pass_for_a_transaction_under_autocommit(other_engine, outbox, inbox):
    with other_engine(isolation_level="AUTOCOMMIT").begin() as connection, connection.begin_nested():
        assert_refused(connection, outbox, inbox)


def test_a_program_that_sends_begin_itself_has_a_real_transaction(engine, other_engine, outbox, inbox):
    """SQLAlchemy's manual recommends this for SQLite."""
    by_hand = other_engine(connect_args=driver_autocommit(engine))
    sa.event.listen(by_hand, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with by_hand.connect() as connection:
        write_both(connection, outbox, inbox)
        connection.rollback()
        assert counts(engine, outbox, inbox) == [0, 0]
        with connection.begin_nested():
            write_both(connection, outbox, inbox)
        connection.commit()
    assert counts(engine, outbox, inbox) == [1, 1]


@pytest.mark.parametrize("connect", [sa.Engine.connect, Session])
def test_a_savepoint_that_comes_first_is_undone_with_its_transaction(engine, outbox, inbox, connect):
    with connect(engine) as connection:
        with connection.begin_nested():
            write_both(connection, outbox, inbox)
        connection.rollback()
        assert counts(engine, outbox, inbox) == [0, 0]
        with connection.begin_nested():
            write_both(connection, outbox, inbox)
            undone = connection.begin_nested()
            outbox.add(connection, "t", b"undone")
            undone.rollback()
        connection.commit()
    assert counts(engine, outbox, inbox) == [1, 1]


def test_a_change_in_an_earlier_savepoint_does_not_commit_without_its_message(engine, outbox):
    orders = sa.Table("orders", sa.MetaData(), sa.Column("id", sa.Integer))
    orders.create(engine)
    with Session(engine) as session:
        with session.begin_nested():
            session.execute(orders.insert().values(id=1))
        outbox.add(session, "t", b"")
        session.rollback()
    assert [count_rows(engine, orders), count_rows(engine, outbox.table)] == [0, 0]


@only_on("mariadb")
def test_tables_are_made_able_to_roll_back_and_others_are_refused(engine, other_engine):
    myisam = other_engine(connect_args={"init_command": "SET default_storage_engine = MyISAM"})
    outbox, inbox = Outbox(), Inbox()
    outbox.create(myisam)
    inbox.create(myisam)
    with myisam.connect() as connection:
        write_both(connection, outbox, inbox)
    assert counts(engine, outbox, inbox) == [0, 0]

    execute(engine, "ALTER TABLE mqcluster_outbox ENGINE=MyISAM", "ALTER TABLE mqcluster_inbox ENGINE=Aria")
    with engine.connect() as connection:
        assert_refused(connection, outbox, inbox, match="ALTER TABLE mqcluster_.*box ENGINE=InnoDB")
    execute(engine, "ALTER TABLE mqcluster_outbox ENGINE=InnoDB")
    assert add(engine, outbox, b"")


def new_base():
    class Base(DeclarativeBase):
        pass

    return Base


def test_a_session_with_binds_writes_in_the_transaction_of_the_tables_database(engine, outbox, inbox):
    base, other_base, elsewhere = new_base(), new_base(), sa.create_engine("sqlite://")
    in_base = [Outbox(base.metadata), Inbox(base.metadata)]
    by_table = {outbox.table: engine, inbox.table: engine}
    for session, boxes in [
        (Session(binds={base: engine}), [outbox, inbox]),
        (Session(binds={base: engine, other_base: elsewhere}), in_base),
        (Session(elsewhere, binds={base: engine}), in_base),
        (Session(engine, binds={other_base: elsewhere}), [outbox, inbox]),
        (Session(binds={base: elsewhere, **by_table}), [outbox, inbox]),
        (scoped_session(sessionmaker(binds={base: engine})), [outbox, inbox]),
    ]:
        write_both(session, *boxes)
        session.rollback()
        assert counts(engine, outbox, inbox) == [0, 0]
        write_both(session, *boxes)
        session.commit()
        assert counts(engine, outbox, inbox) == [1, 1]
        boxes[1].prune(session, older_than=0.0)
        session.close()
        execute(engine, outbox.table.delete(), inbox.table.delete())
    with Session(binds={base: engine, other_base: elsewhere}) as session:
        assert_refused(session, outbox, inbox, match="Add the table to its binds")


@only_on("sqlite")
def test_the_inbox_does_not_ask_a_sessions_replica(engine, inbox):
    replica = sa.create_engine("sqlite://")
    inbox.create(replica)

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            return replica if isinstance(clause, sa.Select) else engine

    with Routing() as session:
        assert [inbox.first_time(session, delivered(), group="g") for _ in range(2)] == [True, False]


def test_names_that_differ_in_case_have_inbox_rows_of_their_own(engine, inbox):
    for expected in (True, False):
        for group, topic in [("Billing", "t"), ("billing", "t"), ("billing", "T")]:
            with engine.begin() as connection:
                assert inbox.first_time(connection, delivered(topic), group=group) is expected


def test_an_inbox_row_with_an_unqualified_key_counts_for_its_own_names_alone(engine, inbox):
    row = {"consumer_group": "Billing", "topic": "t", "message_key": sha256(b"id-1").hexdigest(), "handled_ms": 1}
    execute(engine, inbox.table.insert().values(row))
    with engine.begin() as connection:
        assert not inbox.first_time(connection, delivered(), group="Billing")
        assert inbox.first_time(connection, delivered("T"), group="Billing")
        assert [inbox.first_time(connection, delivered(), group="billing") for _ in range(2)] == [True, False]
