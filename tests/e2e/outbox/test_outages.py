"""The tests of tests/outbox/test_outages.py, on PostgreSQL and MariaDB."""

from tests.outbox.test_outages import *  # noqa: F403
