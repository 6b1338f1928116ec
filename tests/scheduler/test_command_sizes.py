"""Whatever was sent, cancelled or due together, the commands that the leader builds from it fit in an entry."""

from contextlib import closing

import pytest
from applying import Applier

from mqcluster.cluster.leader.retention.relocation import build_relocation
from mqcluster.cluster.state.commands import CreateTopic, OpenProducer, Send
from mqcluster.protocol import delays
from mqcluster.protocol.limits import KIB, MAX_BATCH_MESSAGES, MAX_BODY_BYTES, MAX_REQUEST_BYTES, MIB
from mqcluster.replication.proposer import MAX_COMMAND_BYTES
from mqcluster.scheduler.leader.release import build_release, plan_release
from mqcluster.scheduler.sorted_batches import read_due
from mqcluster.scheduler.state.commands import Cancel, Expire
from mqcluster.scheduler.state.delays import DELAYED_BATCHES
from mqcluster.storage.command_framing import pack_command

DELAY_MS = 1000
TINY = [b""] * MAX_BATCH_MESSAGES
# As many messages as a broker takes in one batch, with nearly as many bytes.
LARGEST = [bytes(MAX_REQUEST_BYTES // MAX_BATCH_MESSAGES - 2)] * MAX_BATCH_MESSAGES


@pytest.fixture
def applier():
    with closing(Applier()) as applier:
        applier.apply(CreateTopic("t", 1))
        yield applier


def send(applier, bodies, *, cancel_first=False, own_dues=False, attributes=()):
    """Send a delayed batch, and return the ids that wait. With `own_dues` it is stored as a sorted run."""
    rule = (delays.AFTER, None if own_dues else DELAY_MS)
    dues = [DELAY_MS] * len(bodies) if own_dues else None
    first_id = applier.send_one("t", 0, bodies, rule=rule, dues=dues, attributes=attributes).first_id
    ids = list(range(first_id, first_id + len(bodies)))
    if cancel_first:
        due_ms = read_due(applier.segments, applier.machine.schedule.batch_of(first_id), first_id)
        applier.apply(Cancel(ids.pop(0), due_ms))
    return ids


def apply_measured(applier, command, blob):
    size_bytes = sum(map(len, pack_command(command.encode(), blob)))
    assert size_bytes <= MAX_COMMAND_BYTES
    command.checked_cost()
    applier.apply(command, blob=blob)
    return size_bytes


def release_all(applier):
    """Return the size of each release."""
    applier.now_ms += DELAY_MS
    sizes = []
    while (plan := plan_release(applier.machine.schedule, applier.now_ms)).delayed_batches:
        sizes.append(apply_measured(applier, *build_release(applier.segments, plan)))
    return sizes


def released_ids(applier):
    return [message.id for message in applier.read("t", 0)]


def test_the_ids_that_a_cancel_adds_to_a_batch_count_towards_the_release(applier):
    ids = [id_ for _ in range(6) for id_ in send(applier, TINY, cancel_first=True)]
    assert max(release_all(applier)) < 3 * MIB
    assert released_ids(applier) == ids


@pytest.mark.parametrize("own_dues", [False, True])
def test_the_largest_batch_does_not_share_a_release(applier, own_dues):
    ids = send(applier, [bytes(2 * MIB - KIB)], own_dues=own_dues)
    ids += send(applier, LARGEST, cancel_first=True)
    ids += send(applier, [b"last"], own_dues=own_dues)
    first, largest, last = release_all(applier)
    assert last < KIB < first < 2 * MIB < largest
    assert released_ids(applier) == ids


def test_a_large_message_of_a_sorted_run_does_not_share_a_release(applier):
    ids = send(applier, [b"first"])
    ids += send(applier, [bytes(MAX_BODY_BYTES), b"small", bytes(MAX_BODY_BYTES)], own_dues=True)
    assert [size_bytes // MIB for size_bytes in release_all(applier)] == [0, 4, 0, 4]
    assert released_ids(applier) == ids


def test_retention_can_move_a_sorted_run_that_only_just_fitted_when_it_was_sent(applier):
    """Its rows make a sorted run larger than the request that brought it, so no other limit is reached first."""
    producer_id = applier.apply(OpenProducer())
    ids = send(applier, [bytes(MIB - KIB)])

    def sorted_run(padding_bytes):
        bodies = [bytes(MIB + padding_bytes), *[bytes(170)] * (MAX_BATCH_MESSAGES - 1)]
        header, payload = applier.batch("t", 0, bodies, rule=(delays.AFTER, None), dues=[DELAY_MS] * len(bodies))
        return Send(producer_id, 1, 1, False, 0, [header]), payload

    command, blob = sorted_run(0)
    spare_bytes = MAX_COMMAND_BYTES - sum(map(len, pack_command(command.encode(), blob)))
    assert apply_measured(applier, *sorted_run(spare_bytes)) == MAX_COMMAND_BYTES
    _, run = applier.machine.schedule.batches_by_due()
    ids += range(run.first_id, run.last_id + 1)

    pages = [page for page in applier.machine.relocation.pages(0, run.address + run.size_bytes) if page]
    assert len(pages) == 2
    for page in pages:
        apply_measured(applier, *build_relocation(applier.segments, page))
    release_all(applier)
    assert released_ids(applier) == ids


@pytest.mark.parametrize(("one_long_row", "steps_left"), [(True, 2), (False, 0)])
def test_a_sweep_takes_one_step_of_a_deletion_unless_the_first_release_wrote_it(applier, one_long_row, steps_left):
    expiry = applier.machine.expiry
    for key in (b"1", b"2", b"3"):
        expiry.add(DELAYED_BATCHES, key, applier.now_ms - 1)
    applier.apply(Expire(one_long_row=one_long_row))
    assert len(list(expiry._rows.scan())) == steps_left


def test_one_release_takes_from_a_thousand_sorted_batches_that_interleave(applier):
    for _ in range(1000):
        applier.send_one("t", 0, [b"early", b"late"], rule=(delays.AFTER, None), dues=[1, DELAY_MS])
    assert len(release_all(applier)) == 1
