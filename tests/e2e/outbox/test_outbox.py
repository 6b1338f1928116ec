"""The tests of tests/outbox/test_outbox.py, on PostgreSQL and MariaDB."""

from tests.outbox.test_outbox import *  # noqa: F403
