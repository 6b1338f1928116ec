"""The tests of tests/outbox/test_transactions.py, on PostgreSQL and MariaDB."""

from tests.outbox.test_transactions import *  # noqa: F403
