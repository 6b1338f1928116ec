"""Sending a message back is how these consumers get past it, so that works when sends are refused."""

import pytest
from support import until

import mqcluster
from mqcluster.gateway.rocketmq.codes import ResponseCode


async def fill_the_disk(broker):
    disks = broker._broker.service.node.disks
    disks.min_free_bytes = 2**62
    await until(lambda: not disks.majority_has_room)
    with pytest.raises(mqcluster.DiskFull):
        await broker.client.send("t", b"")


@pytest.mark.parametrize("orderly", [False, True])
async def test_without_room_a_group_sends_back_as_many_messages_as_it_is_owed(broker, client, remote, orderly):
    await client.send_batch("t", [b"0", b"1"])
    await remote.join("a", "g", "t")
    first, second = await remote.take("g", "t")
    await fill_the_disk(broker)

    async def give_up(record):
        if orderly:
            return await remote.send("%RETRY%g", record.body, {"RETRY_TOPIC": "t"}, j=1, l=1)
        return await remote.send_back("g", record, -1)

    answers = [await give_up(record) for record in (first, second, second)]
    assert [answer.code for answer in answers] == [
        ResponseCode.SUCCESS,
        ResponseCode.SUCCESS,
        ResponseCode.SERVICE_NOT_AVAILABLE,
    ]
    assert "nearly full" in answers[-1].remark
    assert len(await client.admin.dead_letters("g")) == 2


async def test_without_room_a_retry_can_be_sent_back_in_its_turn(broker, client, remote):
    await client.send("t", b"poison")
    await remote.join("a", "g", "t")
    (record,) = await remote.take("g", "t")
    await fill_the_disk(broker)
    for offset in range(3):
        assert (await remote.send_back("g", record, 1)).code == ResponseCode.SUCCESS
        (record,) = await remote.take("g", "%RETRY%g", offset)
