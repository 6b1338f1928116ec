"""What look-up says of a message whose send is still in the log, when later records about it are not."""

import pytest
from support import read_bodies, take, until

import mqcluster
from mqcluster.cluster.state.commands import LogRange, ThinLog
from mqcluster.protocol.ids import parse_id
from mqcluster.scheduler.state.commands import Cancel
from tests.cluster.retention.cutting import (
    SHORT_S,
    quick_cuts,  # noqa: F401
    service_of,
)

HOUR_S = 3600


async def until_expired(client):
    async def has_expired():
        return sum((await client.admin.topic("orders")).shares[0].start_offsets) == 1

    await until(has_expired)
    assert await read_bodies(client, "orders") == []


async def thin(broker, start, end):
    await service_of(broker).leader.proposals.execute(ThinLog([LogRange(start, end)]))


async def test_a_commit_that_is_gone_does_not_let_a_late_rollback_count(clock, broker, client):
    service = service_of(broker)
    await client.admin.create_topic("orders", retention=SHORT_S)
    async with client.transaction("orders", b"paid", producer_group="shop") as payment:
        payment.defer()
    start = service.node.log.applied.end
    await client.admin.commit_transaction(payment.id)
    end = service.node.log.applied.end
    with pytest.raises(mqcluster.Conflict):
        await client.admin.rollback_transaction(payment.id)
    await until_expired(client)
    clock.jump(2 * HOUR_S)
    address = parse_id(service.node.log.identity.group_id, payment.id)
    await until(lambda: service.machine.transactions.find(address) is None)
    await thin(broker, start, end)
    with pytest.raises(mqcluster.NotFound):
        await client.admin.show_message(payment.id)


async def test_a_release_that_is_gone_does_not_let_a_late_cancel_count(clock, broker, client):
    service = service_of(broker)
    log = service.node.log
    await client.admin.create_topic("orders", retention=SHORT_S)
    timer = await client.send("orders", b"reminder", delay=600)
    start = log.applied.end
    clock.jump(601)
    await until_expired(client)
    end = log.applied.end
    with pytest.raises(mqcluster.Conflict):  # the leader read the due time just before the release
        await service.leader.proposals.execute(Cancel(parse_id(log.identity.group_id, timer.id), due_ms=1))
    await thin(broker, start, end)
    with pytest.raises(mqcluster.NotFound):
        await client.admin.show_message(timer.id)


async def test_a_redrive_that_is_gone_does_not_let_a_later_purge_count(broker, client):
    log = service_of(broker).node.log
    await client.admin.update_group("workers", max_retries=0)
    job = await client.send("jobs", b"job")
    async with client.subscribe("jobs", group="workers", start="earliest") as messages:
        (await take(messages, 1))[0].retry()
    start = log.applied.end
    assert await client.admin.redrive("workers") == 1
    end = log.applied.end
    assert await read_bodies(client, "jobs", group="workers") == [b"job"]
    await client.admin.purge("workers")
    await thin(broker, start, end)
    assert [progress.state for progress in (await client.admin.show_message(job.id)).groups] == ["acknowledged"]
