"""Every command states what it may cost, and neither a command nor an entry can cost more."""

import pytest
import trio

from mqcluster.cluster.state.commands import Barrier, once
from mqcluster.cluster.state.queue_owners import AssignQueues, NoteAbsence, QueueMove
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.replication.proposer import ENTRY_COST
from mqcluster.scheduler.state.applying import HIGHEST_BOUND, declared_commands


def moves(count):
    """Return a command of this cost that changes nothing."""
    return AssignQueues(0, [QueueMove(0, 0, "")] * count)


@pytest.fixture
def service(broker, client):
    return broker._broker.service


@pytest.mark.parametrize("command", declared_commands(), ids=lambda command: command.__name__)
def test_a_command_states_its_bound(command):
    assert "bound" in vars(command), "give it a `bound`, and a `cost` method if its fields tell what it costs"
    assert 0 < command.bound.items <= HIGHEST_BOUND


@pytest.mark.parametrize("wrap", [lambda command: command, lambda command: once("t", command)], ids=["bare", "once"])
async def test_a_command_over_its_bound_is_not_proposed(service, wrap):
    await service.node.execute(wrap(moves(MAX_QUEUES)))
    with pytest.raises(LimitExceeded, match="1,025 queues, over the limit of 1,024"):
        await service.node.execute(wrap(moves(MAX_QUEUES + 1)))


async def test_small_commands_that_cost_much_do_not_share_an_entry(service):
    costly = NoteAbsence(0, (), absent=True)
    assert 2 * costly.cost() > ENTRY_COST
    before = service.node.log.last.index
    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(service.node.execute, costly)
    assert service.node.log.last.index - before >= 20


async def test_a_cheap_command_passes_a_crowd_of_costly_ones(service):
    order = []

    async def execute(command):
        await service.leader.proposals.execute(command)
        order.append(type(command))

    async with trio.open_nursery() as nursery:
        for _ in range(30):
            nursery.start_soon(execute, moves(MAX_QUEUES))
        while not order:
            await trio.lowlevel.checkpoint()
        passed = len(order)
        await execute(Barrier())
    assert order.index(Barrier) <= passed + 2
