"""A long deduplication key is remembered by its hash."""

from contextlib import closing

import pytest

from mqcluster.cluster.state.commands import CreateTopic, OpenProducer, Send
from tests.applying import DEDUP_MS, Applier

KEY = "k" * 1000


@pytest.mark.parametrize("first_is_hashed", [True, False], ids=["hashed", "as data format 1 stored it"])
def test_a_long_key_is_recognised_until_it_expires(first_is_hashed):
    with closing(Applier()) as applier:
        applier.apply(CreateTopic("t", 1))

        def is_duplicate(key, hashed=True):
            header, payload = applier.batch("t", 0, [b"body"], dedup_key=key)
            command = Send(applier.apply(OpenProducer()), 1, 1, False, DEDUP_MS, [header], hashed)
            return applier.apply(command, payload)[0].duplicate

        assert not is_duplicate(KEY, first_is_hashed)
        ((row_key, _),) = applier.store.scan(b"k", b"l")
        assert (len(row_key) < 100) == first_is_hashed
        assert is_duplicate(KEY)
        assert not is_duplicate(KEY + "!")
        applier.now_ms += DEDUP_MS + 1
        assert not is_duplicate(KEY)
        assert is_duplicate(KEY)
