"""Deduplication keys in the state: the journal, its index, and the rows of data format 1."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from mqcluster.cluster.state import key_index, key_journal
from mqcluster.cluster.state.commands import CreateTopic, KeyColumn, OpenProducer, Send
from mqcluster.cluster.state.send_results import RefusalCode, SplitResult
from mqcluster.protocol.errors import OutOfSequence
from mqcluster.scheduler.state.commands import Expire
from mqcluster.storage.leaves import END_KEY
from mqcluster.storage.state import APPLIED_KEY
from tests.applying import DEDUP_MS, Applier


@pytest.fixture
def applier():
    with closing(Applier()) as applier:
        applier.apply(CreateTopic("t", 1))
        yield applier


def column(applier, keys, left_out=()):
    bodies = [key.encode() for index, key in enumerate(keys) if index not in left_out]
    batch, payload = applier.batch("t", 0, bodies)
    return replace(batch, key_column=KeyColumn(keys, left_out)), payload


def send(applier, batch, payload, *, dedup_ms=DEDUP_MS, hashes_keys=True):
    producer_id = applier.apply(OpenProducer())
    result = applier.apply(Send(producer_id, 1, 1, False, dedup_ms, [batch], hashes_keys), payload)
    return result if isinstance(result, OutOfSequence) else result[0]


def receipts(result):
    """Return each message's offset, and whether it is a duplicate."""
    parts = result.parts if isinstance(result, SplitResult) else [result]
    return [(part.offset + index, part.duplicate) for part in parts for index in range(part.messages)]


def sweep(applier):
    while applier.machine.expiry.is_due(applier.now_ms):
        applier.apply(Expire())


@pytest.mark.parametrize("hashes_keys", [True, False], ids=["in the journal", "as data format 1 stored it"])
def test_a_key_is_recognised_alone_and_in_a_column_until_it_expires(applier, hashes_keys):
    key = "k" * 1000
    assert not send(applier, *applier.batch("t", 0, [b"first"], dedup_key=key), hashes_keys=hashes_keys).duplicate
    applier.checkpoint(reopen=True)
    assert applier.send_one("t", 0, [b"again"], dedup_key=key).duplicate
    assert receipts(send(applier, *column(applier, ["new", key], [1]))) == [(1, False), (0, True)]
    applier.now_ms += DEDUP_MS + 1
    assert not applier.send_one("t", 0, [b"later"], dedup_key=key).duplicate
    assert applier.send_one("t", 0, [b"again"], dedup_key=key).offset == 2


@pytest.mark.parametrize("left_out", [[], [0], [1, 2]])
def test_a_send_is_put_off_unless_just_its_repeats_were_left_out(applier, left_out):
    applier.send_one("t", 0, [b"b"], dedup_key="b")
    assert isinstance(send(applier, *column(applier, ["a", "b", "c"], left_out)), OutOfSequence)
    assert receipts(send(applier, *column(applier, ["a", "b", "c"], [1]))) == [(1, False), (0, True), (2, False)]
    assert [message.body for message in applier.read("t", 0)] == [b"b", b"a", b"c"]


def test_a_repeated_request_gets_its_split_result_again_after_a_restart(applier):
    applier.send_one("t", 0, [b"x", b"y"], dedup_key="of two")
    producer_id = applier.apply(OpenProducer())
    batches = [column(applier, ["a", "of two", "a", "b"], [1, 2])]
    (result,) = applier.send(producer_id, 1, 1, batches)
    new, refusal, repeat, last = result.parts
    assert (new.offset, refusal.code, repeat, last.offset) == (2, RefusalCode.DEDUP_COUNT, (*new[:-1], True), 3)
    applier.checkpoint(reopen=True)
    assert applier.send(producer_id, 1, 1, batches) == (result,)


@pytest.mark.parametrize("filters_bytes", [2**20, 100], ids=["filters", "too many keys for filters"])
def test_keys_are_known_just_while_their_windows_last_and_restarts_change_no_row(monkeypatch, filters_bytes):
    for module in (key_index, key_journal):
        monkeypatch.setattr(module, "DEDUP_BUCKETS", 16)  # so that each has many turns
    monkeypatch.setattr(key_index, "_FILTERS_BYTES", filters_bytes)
    rng = random.Random(0)
    with closing(Applier()) as steady, closing(Applier()) as restarted:
        both = (steady, restarted)
        for applier in both:
            applier.apply(CreateTopic("t", 1))
        known = {}  # each key's offset and deadline
        stored = 0
        for step in range(250):
            now_ms = steady.now_ms = restarted.now_ms = steady.now_ms + (5000 if step == 150 else rng.randrange(20))
            dedup_ms = rng.choice([300] * 9 + [2000])
            keys = [str(rng.randrange(3000)) for _ in range(rng.choice([1, 1, 5, 150]))]
            expected = []
            for key in keys:
                is_repeat = key in known and known[key][1] >= now_ms
                if not is_repeat:
                    known[key] = (stored, now_ms + dedup_ms)
                    stored += 1
                expected.append((known[key][0], is_repeat))
            left_out = [index for index, (_, is_repeat) in enumerate(expected) if is_repeat]
            for applier in both:
                if step % 5 == 0:
                    sweep(applier)
                assert receipts(send(applier, *column(applier, keys, left_out), dedup_ms=dedup_ms)) == expected
            if step % 23 == 0:
                restarted.checkpoint(reopen=True)
                rows = [[row for row in each.store.scan(b"", END_KEY) if row[0] != APPLIED_KEY] for each in both]
                assert rows[0] == rows[1]
        entries = sum(len(row) for _, row in steady.store.scan(b"Db", b"Dc")) // 8
        assert 0 < entries < stored / 2
        steady.now_ms += 2001
        sweep(steady)
        assert list(steady.store.scan(b"D", b"E")) == []
