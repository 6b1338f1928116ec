from itertools import count

import trio

from mqcluster.protocol.net.handshake import Introduction
from mqcluster.replication import bootstrap
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS
from mqcluster.storage.identity import Identity, Standing


async def test_a_new_broker_finds_a_group_whose_log_never_stands_still(monkeypatch, autojump_clock):
    old, new, indexes = "127.0.0.1:1", "127.0.0.1:2", count(1)

    async def survey(addresses, secret, timeout_s):
        await trio.sleep(0.01)
        return {old: Introduction(old, "old", "default", "group", (old,), (("old", old),), next(indexes))}

    monkeypatch.setattr(bootstrap, "survey", survey)
    with trio.fail_after(1):
        identity = await bootstrap.find_group(
            Identity("new", group_name="default", peers=(old, new)), new, b"", DEFAULT_TIMEOUTS
        )
    assert (identity.standing, identity.group_id) == (Standing.NEEDS_SNAPSHOT, "group")
