"""The declarations of log commands and rows, and the constants that are part of the format."""

from collections.abc import Generator
from contextlib import closing
from typing import get_args, get_origin, get_type_hints

import pytest
from applying import Applier

from mqcluster.cluster.state.commands import CreateTopic, Once, OpenProducer, TruncateLog
from mqcluster.cluster.state.offsets import Ownership
from mqcluster.cluster.state.send_results import BatchRefusal, RefusalCode, read_batch_result
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol import limits, rocketmq_groups, transactions
from mqcluster.protocol.errors import NotFound, ProtocolError
from mqcluster.protocol.schema import tag_of
from mqcluster.scheduler.sorted_batches import DUE
from mqcluster.scheduler.state import format_constants
from mqcluster.scheduler.state.applying import declared_commands
from mqcluster.storage.rows import codec_of


@pytest.fixture
def applier():
    with closing(Applier()) as applier:
        applier.apply(CreateTopic("t", 1))
        yield applier


def test_every_command_has_its_own_tag_and_an_apply_function(applier):
    commands = declared_commands()
    assert len({tag_of(command) for command in commands}) == len(commands)
    assert set(applier.machine.apply_functions) == set(commands)


@pytest.mark.parametrize("command", [each for each in declared_commands() if each is not Once], ids=tag_of)
def test_an_apply_function_returns_the_declared_result(applier, command):
    returned = get_type_hints(applier.machine.apply_functions[command])["return"]
    if get_origin(returned) is Generator:
        returned = get_args(returned)[-1]
    assert returned == command.result_type()


def test_a_command_that_breaks_its_declaration_cannot_be_proposed():
    with pytest.raises(ProtocolError, match="TruncateLog is malformed"):
        TruncateLog(-1).encode()


@pytest.mark.parametrize("row_type", [Ownership, Subscription], ids=["nested", "flat"])
def test_a_row_can_gain_a_field(row_type):
    required = () if row_type is Ownership else (1, "g", "t", "", 2, 4)
    row = row_type(*required)
    read = codec_of(row_type).read
    assert read(required) == row
    assert read((*row, "from a newer version")) == row


def test_a_refused_batch_is_remembered_as_a_code(applier):
    producer_id = applier.apply(OpenProducer())
    batches = [applier.batch("absent", 0, [b""]), applier.batch("t", 5, [b""])]
    refusals = (BatchRefusal(RefusalCode.NO_TOPIC, ("absent",)), BatchRefusal(RefusalCode.NO_QUEUE, ("t", 5, 1)))
    assert applier.send(producer_id, 1, 1, batches) == refusals
    applier.checkpoint(reopen=True)
    assert applier.send(producer_id, 1, 1, batches) == refusals


def test_a_refusal_that_was_remembered_as_text_is_still_told():
    error = read_batch_result(("NotFound", "there is no topic")).to_error()
    assert (type(error), str(error)) == (NotFound, "there is no topic")


def test_what_clients_assume_agrees_with_the_format():
    assert limits.PRODUCER_MEMORY_MS == format_constants.PRODUCER_MEMORY_MS
    assert limits.MAX_SENDS_IN_FLIGHT <= format_constants.SEND_WINDOW
    assert limits.MAX_QUEUES <= format_constants.TOMBSTONE_QUEUES
    assert transactions.DECISION_MEMORY_MS == format_constants.DECISION_MEMORY_MS
    assert rocketmq_groups.RETRY_PREFIX == format_constants.RETRY_TOPIC_PREFIX
    assert rocketmq_groups.DEAD_LETTER_PREFIX == format_constants.DEAD_LETTER_TOPIC_PREFIX
    assert DUE.size == format_constants.DUE_TIME_BYTES
