from contextlib import ExitStack, suppress

import pytest
import trio
from faultsuite.seams.network import DIALLER, faulty_network
from faultsuite.seams.switches import Switches
from support import PATIENCE_S, take, until

import mqcluster
from mqcluster.client.consumer import committer
from mqcluster.protocol.util.tasks import background
from tests.cluster.groups.members import shorten_leases


async def subscribe(client, handler):
    async with client.subscribe("t", group="g", lease=1) as messages:
        async for message in messages:
            handler(message)
            message.ack()


async def consume(client, handler):
    await client.consume("t", handler, group="g", lease=1)


@pytest.mark.parametrize("read", [subscribe, consume])
async def test_a_member_whose_lease_ends_while_it_begins_a_trial_does_not_handle_the_message(
    tmp_path, monkeypatch, broker, client, read
):
    shorten_leases(monkeypatch, 1)
    await client.admin.create_topic("t", 1)
    await client.admin.update_group("g", retry_delays=[0.01])
    await client.send("t", b"suspect")
    with suppress(RuntimeError):
        async with client.subscribe("t", group="g") as messages:
            await take(messages, 1)
            raise RuntimeError("its worker dies")

    switches, handled, begin_isolation = Switches(tmp_path), [], committer.Committer.begin_isolation
    cut_off = trio.Event()

    async def begin_isolation_unanswered(self, message):
        monkeypatch.setattr(committer.Committer, "begin_isolation", begin_isolation)
        cut.enter_context(switches.throw({("cut", broker.address, "slow"): True}))
        cut_off.set()
        await begin_isolation(self, message)

    async def slow_member():
        DIALLER.set("slow")
        async with mqcluster.connect(broker.address) as slow:
            await read(slow, lambda message: handled.append(message.body))

    monkeypatch.setattr(committer.Committer, "begin_isolation", begin_isolation_unanswered)
    with faulty_network(switches), ExitStack() as cut, trio.fail_after(PATIENCE_S):
        async with background() as nursery:
            nursery.start_soon(slow_member)
            await cut_off.wait()
            async with client.subscribe("t", group="g") as messages:
                (await anext(messages)).ack()
            cut.close()
            await client.send("t", b"next")
            await until(lambda: handled)
    assert handled[0] == b"next"
