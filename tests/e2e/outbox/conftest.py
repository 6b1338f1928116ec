from tests.outbox.conftest import *  # noqa: F403
