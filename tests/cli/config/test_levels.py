"""Brokers' own settings of the delay levels, against the group's one list."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from support import EmbeddedGroup, find_leader, until, until_all_follow

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.tasks import background
from mqcluster.scheduler.leader.level_sync import LevelSetting


@pytest.fixture
def start_group(tmp_path, monkeypatch):
    reported, report = set(), LevelSetting._report

    async def noting(self, node):
        answer = await report(self, node)
        reported.add(self._address)
        return answer

    monkeypatch.setattr(LevelSetting, "_report", noting)

    class Group(EmbeddedGroup):
        async def run_with(self, settings, *, wait=True):
            """Restart some brokers, each with its own setting, and wait until the group has heard them."""
            await self.stop(*(settings.keys() & self.brokers.keys()))
            reported.difference_update(settings)
            for address, levels in settings.items():
                self._options = {"delay_levels": levels}
                await self.start(address)
            await until(lambda: not wait or reported.issuperset(settings))

    @asynccontextmanager
    async def start(size):
        async with background() as nursery:
            yield Group(tmp_path, size, nursery, {})

    return start


async def levels_of(group):
    async with mqcluster.connect(list(group.brokers)) as client:
        return " ".join(f"{lane.delay_ms // 1000}s" for lane in await client.admin.schedule_status() if lane.level)


async def levels_under_each_leader(group):
    seen = set()
    async with mqcluster.connect(group.addresses) as client:
        await until_all_follow(client)
        for address in group.addresses:
            await client.admin.transfer(address)
            seen.add(await levels_of(group))
    return seen


def warnings(caplog):
    return [message for message in caplog.messages if "this broker's delay levels" in message]


async def test_the_first_send_already_has_the_brokers_levels(tmp_path):
    (address,) = free_addresses(1)
    for levels, hours in (("5h", 5), ("9h", 9)):
        async with mqcluster.embed(tmp_path, listen=address, delay_levels=levels) as broker:
            receipt = await broker.client.send("t", b"", delay_level=1)
            assert round((receipt.due_at - datetime.now(UTC)) / timedelta(hours=1)) == hours


async def test_brokers_that_disagree_settle_once_and_say_so_once(start_group, caplog):
    async with start_group(3) as group:
        settings = dict(zip(group.addresses, ("1s", "2s", "3s"), strict=True))
        await group.run_with(settings)
        (chosen,) = await levels_under_each_leader(group)
        assert chosen in settings.values()
        assert len(warnings(caplog)) == 2
        for address, levels in settings.items():
            await group.run_with({address: levels})
            assert await levels_of(group) == chosen


async def test_an_operators_list_stands_until_a_setting_changes(start_group, caplog):
    async with start_group(3) as group:
        await group.run_with(dict.fromkeys(group.addresses, "1s"))
        first = group.addresses[0]
        await group.brokers[first].client.admin.set_levels("7s 8s")
        await until(lambda: len(warnings(caplog)) == 3)
        await group.run_with(dict.fromkeys(group.addresses, "1s"))
        assert await levels_under_each_leader(group) == {"7s 8s"}

        follower = min(set(group.addresses) - {await find_leader(group.brokers[first].client)})
        await group.run_with({follower: "2s"})
        assert await levels_under_each_leader(group) == {"2s"}


async def test_a_setting_that_is_added_counts_and_one_that_is_removed_changes_nothing(start_group):
    async with start_group(1) as group:
        (address,) = group.addresses
        await group.run_with({address: None}, wait=False)
        for _ in range(2):
            await group.brokers[address].client.admin.set_levels("7s")
            await group.run_with({address: "1s"})
            assert await levels_of(group) == "1s"
            await group.run_with({address: None})
            assert await levels_of(group) == "1s"


async def test_a_new_broker_does_not_impose_its_setting(start_group, caplog):
    async with start_group(1) as group:
        await group.run_with({group.addresses[0]: "1s"})
        group.addresses += free_addresses(1)
        await group.run_with({group.addresses[1]: "2s"})
        assert await levels_of(group) == "1s"
        (warning,) = warnings(caplog)
        assert "are '2s', but the group's are '1s'" in warning
