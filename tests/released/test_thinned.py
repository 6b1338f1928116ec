"""Released data among messages that soon go: thinning frees those, and all that the release stored stays."""

from support import until, until_all_follow

from mqcluster.protocol.limits import MIB
from mqcluster.storage.segments import SEGMENT_BYTES
from tests.released.contents import describe
from tests.released.opening import running_brokers
from tests.released.test_released import EXPECTED, IDS, clock, data, data_dirs  # noqa: F401


def without_history(contents):
    """Leave out what only the log's dropped records say: a message's past, and those that never will be delivered."""
    stories = {
        message_id: (story["state"], story["message"] | {"stored_at": None})
        for message_id, story in contents["by_id"].items()
        if story is not None and story["state"] not in ("cancelled", "rolled back")
    }
    by_key = {
        topic: {key: sorted(stories.keys() & found) for key, found in keys.items()}
        for topic, keys in contents["by_key"].items()
    }
    return contents | {"by_id": stories, "by_key": by_key}


async def test_every_broker_serves_all_that_was_stored_after_its_segment_is_thinned(data_dirs, clock):  # noqa: F811
    segments = [max(data_dir.glob("*.log")) for data_dir in data_dirs.values()]
    async with running_brokers(data_dirs) as client:
        await client.admin.create_topic("brief", retention_size=MIB)
        for _ in range(SEGMENT_BYTES // MIB):
            await client.send("brief", bytes(MIB))
        await until(lambda: all(not path.exists() or path.stat().st_blocks * 512 < 4 * MIB for path in segments))
        await client.admin.delete_topic("brief")
    async with running_brokers(data_dirs) as client:
        await until_all_follow(client)
        for address in data_dirs:
            await client.admin.transfer(address)
            contents = await describe(client, IDS.values(), EXPECTED["keys"])
            assert without_history(contents) == without_history(EXPECTED["contents"])
        assert [report.repairs for report in await client.admin.scrub()] == [0] * len(data_dirs)
