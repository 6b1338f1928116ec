"""`Node.leadership`: a block that lasts one term, and proposes commands only in that term."""

import pytest
import trio
from support import PATIENCE_S, until

from mqcluster.cluster.state.commands import Barrier
from mqcluster.protocol.errors import Deposed, NotLeader
from mqcluster.protocol.util.tasks import background

BARRIER = Barrier()


@pytest.fixture
async def nodes(group):
    """The nodes of a group of three, with the leader first."""
    nodes = [broker._broker.service.node for broker in group.brokers.values()]
    await until(lambda: any(node.leading for node in nodes))
    return sorted(nodes, key=lambda node: not node.leading)


async def move_lead(nodes, successor):
    def has_moved():
        for node in nodes:
            if node.leading and node is not successor:
                node.replica.hand_over(successor.replica.id)
        return successor.leading

    await until(has_moved)


async def test_each_term_runs_the_block_once_and_an_old_term_proposes_nothing(nodes):
    leader, follower, _ = nodes
    begun = []
    ended = []

    async def serve():
        while True:
            async with follower.leadership() as term:
                assert follower.leading and term.number == follower.replica.engine.term
                await term.execute(BARRIER)
                begun.append(term)
                await trio.sleep_forever()
            ended.append(term)

    async with background() as nursery:
        nursery.start_soon(serve)
        await move_lead(nodes, follower)
        await until(lambda: begun)
        old = begun[0]
        await move_lead(nodes, leader)
        await until(lambda: old in ended)
        await move_lead(nodes, follower)
        await until(lambda: not begun[-1].ended)
        assert begun[-1].number > old.number
        with pytest.raises(NotLeader, match=f"no longer leads in term {old.number}"):
            await old.execute(BARRIER)
        with pytest.raises(NotLeader, match=f"no longer leads in term {old.number}"):
            old.submit(BARRIER, b"", pytest.fail)


async def test_a_command_in_flight_is_cancelled_inside_the_block_and_answered_outside_it(nodes, monkeypatch):
    leader = nodes[0]
    results = []
    with trio.fail_after(PATIENCE_S):
        async with leader.leadership() as term:
            monkeypatch.setattr(leader.transport, "request", lambda *message: None)
            term.submit(BARRIER, b"", results.append)
            await term.execute(BARRIER)
            pytest.fail("a command committed without a majority")
    assert term.ended
    assert [isinstance(result, Deposed | NotLeader) for result in results] == [True]


async def test_the_block_ends_when_the_broker_stops(group, nodes):
    async with trio.open_nursery() as nursery:
        with trio.fail_after(PATIENCE_S):
            async with nodes[0].leadership() as term:
                nursery.start_soon(lambda: group.stop(*group.addresses, abruptly=True))
                await trio.sleep_forever()
    assert term.ended
