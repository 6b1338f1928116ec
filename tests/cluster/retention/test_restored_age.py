"""After a restore, nothing goes by age until a full retention time has passed."""

import time

import pytest
from support import read_all, until

import mqcluster
from mqcluster.cluster.recovery.restore import restore
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.clock import use_clock
from mqcluster.testing.clock import MovableClock
from mqcluster.testing.hooks import lead_clock
from tests.cluster.retention.cutting import SEGMENT_BYTES, fill, quick_cuts, service_of  # noqa: F401

HOUR_S = 3600
BACKUP_AGE_S = 10 * HOUR_S


@pytest.fixture
async def address(client, tmp_path):
    """Restore a backup into `restored`, ten hours after it was made."""
    await client.send("orders", b"old")
    await client.admin.backup(path := tmp_path / "backup")
    (address,) = free_addresses(1)
    later = MovableClock()
    later.jump(BACKUP_AGE_S)
    with path.open("rb") as file, use_clock(later):
        restore(file, tmp_path / "restored", address, lambda *_: None)
    return address


async def is_gone(client):
    return not await read_all(client, "orders")


async def check_that_age_counts_from_the_restore(leader, *followers):
    async def pass_time(since_restore_s):
        for broker in (leader, *followers):
            lead_clock(service_of(broker), BACKUP_AGE_S + since_restore_s)
        due_ms = (time.time() + BACKUP_AGE_S + since_restore_s - 1) * 1000
        await until(lambda: service_of(leader).node.time.earliest_ms() > due_ms)

    await pass_time(0.9 * HOUR_S)
    await service_of(leader).leader.retention.expiry._expire_once()
    assert not await is_gone(leader.client)
    await pass_time(1.1 * HOUR_S)
    await until(lambda: is_gone(leader.client))


async def test_an_old_backup_is_kept_for_a_full_retention_time(address, tmp_path):
    async with mqcluster.embed(tmp_path / "restored", listen=address, retention=HOUR_S) as broker:
        await broker.client.admin.topics()
        await check_that_age_counts_from_the_restore(broker)


async def test_a_broker_that_joins_later_and_leads_keeps_it_too(address, tmp_path):
    (other,) = free_addresses(1)
    async with (
        mqcluster.embed(tmp_path / "restored", listen=address, retention=HOUR_S) as first,
        mqcluster.embed(tmp_path / "joined", listen=other, peers=[address], retention=HOUR_S) as second,
    ):
        await first.client.admin.topics()
        await until(lambda: len(service_of(first).node.replica.membership.applied.voters) == 2)
        await first.client.admin.transfer(other)
        await until(lambda: service_of(second).node.leading)
        await check_that_age_counts_from_the_restore(second, first)


async def test_the_size_limit_holds_meanwhile(address, tmp_path):
    options = {"retention": HOUR_S, "retention_bytes": 16 * SEGMENT_BYTES}
    async with mqcluster.embed(tmp_path / "restored", listen=address, **options) as broker:
        await fill(broker.client, 16)
        await until(lambda: service_of(broker).status().log_bytes < 14 * SEGMENT_BYTES)
        assert (await broker.client.admin.topic("filler")).messages < 64
