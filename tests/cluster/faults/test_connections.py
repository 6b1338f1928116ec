import resource
import socket
from contextlib import ExitStack

import trio
from faultsuite.cluster import open_group
from faultsuite.seams.disk import SEGMENT_BYTES

from mqcluster.protocol.net.address import split_address

OPEN_FILES = 200


async def test_connections_that_never_greet_leave_descriptors_for_the_log(tmp_path, monkeypatch):
    (tmp_path / "limits.py").write_text(
        f"import resource\ndef lower(): resource.setrlimit({resource.RLIMIT_NOFILE}, ({OPEN_FILES}, {OPEN_FILES}))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    async with open_group(tmp_path, 1, patches=["limits:lower"], patience_s=20) as group:
        await group.until_writable()
        with ExitStack() as stack:
            for _ in range(OPEN_FILES):
                stack.enter_context(socket.create_connection(split_address(group.members[0])))
            await trio.sleep(0.5)  # for the broker to accept all that it will
            await group.client.send("t", bytes(SEGMENT_BYTES))
        await group.until_repaired()  # which needs a new connection
        assert not group.crashes()
