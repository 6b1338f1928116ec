"""A client while brokers come and go."""

import shutil
import time

import pytest
import trio
from support import embedded_group, find_leader, read_all, read_bodies, take, until, until_all_follow

import mqcluster
from mqcluster.protocol.errors import GroupReplaced


@pytest.mark.parametrize("size", [1, 3, 5])
async def test_a_group_works_without_a_minority_and_remembers_dedup_keys_over_a_restart(tmp_path, size):
    async with embedded_group(tmp_path / "group", size) as group, mqcluster.connect(group.addresses[-1]) as client:
        first = await client.send("t", b"a", queue=0, dedup_key="k")
        await group.restart()
        async with mqcluster.connect(group.addresses) as other:
            assert await other.send("t", b"a", queue=0, dedup_key="k") == first._replace(duplicate=True)
        for _ in range(size // 2):
            await group.stop(await find_leader(client), abruptly=True)
        assert (await client.send("t", b"b", queue=0)).offset == 1
        assert await read_bodies(client, "t") == [b"a", b"b"]


async def test_without_a_majority_a_send_fails_at_its_deadline_and_names_who_is_missing(group):
    async with mqcluster.connect(group.addresses) as client:
        await client.send("t", b"stored", queue=0)
        leader = await find_leader(client)
        followers = [address for address in group.addresses if address != leader]
        await group.stop(*followers)
        with pytest.raises((mqcluster.UnknownOutcome, mqcluster.Unavailable), match="majority") as doubtful:
            await client.send("t", b"doubtful", queue=0, timeout=0.3)
        assert all(address in str(doubtful.value) for address in followers)
        await group.stop(leader)
        await group.start(leader)
        with pytest.raises(mqcluster.Unavailable, match="majority") as refused:
            await client.send("t", b"not stored", queue=0, timeout=0.5)
        assert all(address in str(refused.value) for address in followers)
        (status,) = await client.admin.status()
        assert status.leader is None
        assert {member.address for member in status.members if member.role == "unreachable"} == {*followers}
        await group.start(*followers)
        await client.send("t", b"last", queue=0)
        maybe = [b"doubtful"] if isinstance(doubtful.value, mqcluster.UnknownOutcome) else []
        assert await read_bodies(client, "t") in ([b"stored", b"last"], [b"stored", *maybe, b"last"])


@pytest.mark.parametrize(("lost", "stored"), [("lose_requests", []), ("lose_replies", [b"doubtful"])])
async def test_a_send_that_gets_no_answer_is_unknown_and_holds_up_no_later_one(relayed, lost, stored):
    client, relay = relayed
    await client.send("t", b"first", queue=0)
    setattr(relay, lost, True)
    with pytest.raises(mqcluster.UnknownOutcome, match="may or may not") as unknown:
        await client.send("t", b"doubtful", queue=0, timeout=0.2)
    assert not isinstance(unknown.value, mqcluster.Refused)
    await until(lambda: relay.lost_bytes)
    relay.mend()
    await client.send("t", b"last", queue=0)
    assert await read_bodies(client, "t") == [b"first", *stored, b"last"]


async def test_a_stored_send_stays_unknown_when_its_connection_breaks_and_no_other_opens(relayed, nursery):
    client, relay = relayed
    await client.send("t", b"first", queue=0)

    async def cut_off():
        await until(lambda: relay.lost_bytes)
        relay.mend()
        relay.lose_requests = True

    relay.lose_replies = True
    nursery.start_soon(cut_off)
    with pytest.raises(mqcluster.UnknownOutcome):
        await client.send("t", b"doubtful", queue=0, timeout=0.5)
    await until(lambda: relay.lose_requests)
    relay.mend()
    assert await read_bodies(client, "t") == [b"first", b"doubtful"]


async def test_a_send_behind_one_that_was_lost_and_given_up_is_stored(relayed, nursery):
    client, relay = relayed
    await client.send("t", b"first", queue=0)

    async def give_up():
        with pytest.raises(mqcluster.UnknownOutcome):
            await client.send("t", b"lost", queue=0, timeout=0.3)
        relay.mend()

    relay.lose_requests = True
    nursery.start_soon(give_up)
    await until(lambda: relay.lost_bytes)
    await client.send("t", b"last", queue=0)
    assert await read_bodies(client, "t") == [b"first", b"last"]


async def test_a_new_group_at_the_same_address_and_name_is_refused(tmp_path):
    async with embedded_group(tmp_path / "group", 1) as group, mqcluster.connect(group.addresses) as client:
        (address,) = group.addresses
        await client.send("t", b"old")
        await group.stop(address)
        shutil.rmtree(group.data_dir(address))
        await group.start(address)
        await group.brokers[address].client.admin.create_topic("t")

        async def complaint():
            with pytest.raises((mqcluster.Unavailable, GroupReplaced)) as refusal:
                await client.send("t", b"new", timeout=0.2)
            return "another group named 'default'" in str(refusal.value)

        await until(complaint)
        assert await read_all(group.brokers[address].client, "t") == []


async def test_a_waiting_subscription_follows_the_lead(group):
    async with mqcluster.connect(group.addresses) as client, client.subscribe("t") as subscription:
        for address in group.addresses:
            with trio.move_on_after(0.01):
                await anext(subscription)
            await until_all_follow(client)
            await client.admin.transfer(address)
            assert await find_leader(client) == address
            await client.send("t", address)
            assert (await take(subscription, 1))[0].body == address.encode()


async def test_a_leader_sends_heartbeats_while_it_applies_a_long_request(group, monkeypatch):
    async with mqcluster.connect(group.addresses) as client:
        await client.admin.create_topic("orders", 200)
        await client.send("orders", b"")
        service = group.brokers[await find_leader(client)]._broker.service
        steps = []
        store = service.machine.sends._store
        request = service.node.transport.request

        def slowly(*arguments):
            steps.append("store")
            time.sleep(0.001)
            return store(*arguments)

        monkeypatch.setattr(service.machine.sends, "_store", slowly)
        monkeypatch.setattr(service.node.transport, "request", lambda *frame: (steps.append("send"), request(*frame)))
        async with client.producer() as producer:
            await (await producer.put("orders", b"", queue=0))
            steps.clear()
            for queue in range(200):
                await producer.put("orders", b"", queue=queue)
    assert "send" in steps[steps.index("store") : -steps[::-1].index("store") - 1]
