"""`recover` gives new ids to the messages that may never have committed, and to no others."""

import pytest
from support import embedded_group, find_leader, read_all, until_all_follow

import mqcluster
from mqcluster.storage.leaves import STATE_FILE
from tests.cluster.retention.test_backups import invoke


async def recovered_ids(data_dir, address):
    """Return the plan that `recover` printed, and the ids of the messages that it kept."""
    plan = await invoke("recover", data_dir, "--yes")
    async with mqcluster.embed(data_dir, listen=address) as broker:
        return plan, [message.id for message in await read_all(broker.client, "orders")]


@pytest.mark.parametrize("state_store", ["sound", "lost"])
async def test_an_old_leaders_uncommitted_messages_do_not_have_the_ids_of_later_ones(tmp_path, state_store):
    async with embedded_group(tmp_path / "group") as group:
        async with mqcluster.connect(group.addresses) as client:
            committed = [(await client.send("orders", "committed", queue=0)).id for _ in range(3)]
            await until_all_follow(client)
            leader = await find_leader(client)
            others = [address for address in group.addresses if address != leader]
            await group.stop(*others, abruptly=True)
            with pytest.raises(mqcluster.UnknownOutcome):
                await client.send_batch("orders", ["uncommitted"] * 2000, queue=0, timeout=1)
            await group.stop(leader, abruptly=True)
        await group.start(*others)
        async with mqcluster.connect(others) as client:
            billed = {receipt.id for receipt in await client.send_batch("orders", ["billed"] * 2000, queue=0)}
        await group.stop(*others)
        if state_store == "lost":
            (group.data_dir(leader) / STATE_FILE).unlink()
        plan, kept = await recovered_ids(group.data_dir(leader), leader)
    assert len(kept) == 2003
    assert not billed.intersection(kept)
    assert kept[:3] == committed
    assert "get new ids" in plan


async def test_a_group_of_one_keeps_every_id(tmp_path):
    async with embedded_group(tmp_path / "group", 1) as group:
        (address,) = group.addresses
        async with mqcluster.connect(address) as client:
            sent = [(await client.send("orders", "committed", queue=0)).id for _ in range(3)]
        await group.stop(address, abruptly=True)
        plan, kept = await recovered_ids(group.data_dir(address), address)
    assert kept == sent
    assert "new ids" not in plan
