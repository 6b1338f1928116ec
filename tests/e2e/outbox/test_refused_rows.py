"""The tests of tests/outbox/test_refused_rows.py, on PostgreSQL and MariaDB."""

from tests.outbox.test_refused_rows import *  # noqa: F403
