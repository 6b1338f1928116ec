import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import sqlalchemy as sa
from outbox.helpers import wait_until

from mqcluster.outbox import Inbox, Outbox

_numbers = count()
_AS_USER = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}  # the servers refuse to run as root


@pytest.fixture(scope="session")
def postgresql():
    """The URL of a real server, which has only a Unix socket."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    with _server_folder() as folder:
        subprocess.run(
            [initdb, "-NU", "test", "-A", "trust", f"{folder}/data"], check=True, capture_output=True, **_AS_USER
        )
        command = [Path(initdb).resolve().with_name("postgres"), "-D", f"{folder}/data", "-F", "-h", "", "-k", folder]
        url = sa.make_url(f"postgresql+psycopg://test@/postgres?host={folder}")
        with _serving(command, url, signal.SIGINT):
            yield url


@pytest.fixture(scope="session")
def mariadb():
    """The URL of a real server, which has only a Unix socket. Its collation ignores case, as is usual."""
    pytest.importorskip("pymysql")
    server = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
    install = shutil.which("mariadb-install-db")
    if server is None or install is None:
        pytest.skip("MariaDB is not installed")
    with _server_folder() as folder:
        options = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=8M"]
        options += ["--innodb-flush-log-at-trx-commit=0"]
        subprocess.run(
            [install, *options, "--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"],
            check=True,
            capture_output=True,
            **_AS_USER,
        )
        command = [server, *options, "--skip-networking", f"--socket={folder}/socket", "--character-set-server=utf8mb4"]
        url = sa.make_url(f"mysql+pymysql://root@/mysql?unix_socket={folder}/socket")
        with _serving(command, url, signal.SIGTERM):
            yield url


@contextmanager
def _server_folder():
    with tempfile.TemporaryDirectory() as folder:
        if _AS_USER:
            shutil.chown(folder, _AS_USER["user"])
        yield folder


@contextmanager
def _serving(command, url, stop_signal):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **_AS_USER) as server:
        try:
            wait_until(lambda: _answers(url))
            yield
        finally:
            server.send_signal(stop_signal)


def _answers(url):
    try:
        with sa.create_engine(url, poolclass=sa.NullPool).connect():
            return True
    except sa.exc.OperationalError:
        return False


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def engine(request, tmp_path):
    url = f"sqlite:///{tmp_path}/shop.db"
    if request.param != "sqlite":
        server = request.getfixturevalue(request.param)
        url = server.set(database=f"shop{next(_numbers)}")
        with sa.create_engine(server, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {url.database}")
    engine = sa.create_engine(url)
    yield engine
    engine.dispose()


@pytest.fixture
def other_engine(engine):
    """Makes more engines for the same database, with other settings."""
    engines = []

    def make(**options):
        engines.append(sa.create_engine(engine.url, **options))
        return engines[-1]

    yield make
    for other in engines:
        other.dispose()


@pytest.fixture
def outbox(engine):
    (outbox := Outbox()).create(engine)
    return outbox


@pytest.fixture
def inbox(engine):
    (inbox := Inbox()).create(engine)
    return inbox


@pytest.fixture
def client(mqcluster_broker):
    return mqcluster_broker.client


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("mqcluster.relaying.relay._RETRY_S", 0.05)
