"""The slow tests that go with tests/client/bridge/test_signatures.py."""

import subprocess
import sys

import mqcluster


def test_a_type_checker_sees_through_the_bridge(tmp_path):
    (tmp_path / "program.py").write_text(
        """
from typing import assert_type
from mqcluster import aio, blocking

async def main(client: aio.Client) -> None:
    assert_type(await client.send("t", b"", delay=1), aio.Receipt)
    assert_type(await client.admin.topics(), list[aio.TopicInfo])
    await client.send("t", b"", dealy=1)  # type: ignore[call-arg]
    async with aio.embed("data", retention=1) as broker:
        assert_type(broker.client, aio.Client)

with blocking.connect(timeout=1) as client, client.subscribe("t") as messages:
    assert_type(client.send_batch("t", ["x"]), list[blocking.Receipt])
    assert_type(next(messages), blocking.Message)
    client.admin.topic(1)  # type: ignore[arg-type]
"""
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", tmp_path / "program.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=mqcluster.__path__[0] + "/..")
    assert done.returncode == 0, done.stdout
