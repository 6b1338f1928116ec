"""What the tests of retention share."""

from contextlib import suppress

import pytest
from support import until

from mqcluster.storage.segments import Segments

SEGMENT_BYTES = 64 * 1024
SHORT_S = 0.1


@pytest.fixture(autouse=True)
def quick_cuts(monkeypatch):
    """Small segments, and short waits between the steps of a cut."""
    monkeypatch.setattr(Segments.__init__, "__defaults__", (SEGMENT_BYTES,))
    for module in ("cluster.state.retention", "cluster.leader.retention.expiry"):
        monkeypatch.setattr(f"mqcluster.{module}.STRETCH_MS", 20)
    monkeypatch.setattr("mqcluster.cluster.state.retention.STRETCH_BYTES", 4096)
    duties = [f"cluster.leader.retention.{name}" for name in ("expiry", "size_limits", "usage")]
    monkeypatch.setattr("mqcluster.cluster.leader.retention.thinning._QUIET_S", 0.1)
    monkeypatch.setattr("mqcluster.cluster.leader.retention.size_limits._SHORTEST_REST_S", 0.01)
    for module in (*duties, "storage.checkpoints", "replication.segment_gc"):
        monkeypatch.setattr(f"mqcluster.{module}._PERIOD_S", 0.03)


def service_of(broker):
    return broker._broker.service


def segment_starts(data_dir):
    return sorted(int(path.stem, 16) for path in data_dir.glob("*.log"))


def log_files_bytes(data_dir):
    """Return what the segments take on disk."""
    total = 0
    for path in data_dir.iterdir():
        if path.suffix == ".log" or path.name in ("spent", "spare", "fresh"):
            with suppress(FileNotFoundError):
                total += min(path.stat().st_blocks * 512, SEGMENT_BYTES)
    return total


async def fill(client, segments=3, topic="filler"):
    for _ in range(segments * 4):
        await client.send(topic, bytes(SEGMENT_BYTES // 4))


async def cut_past_now(broker):
    """Wait until all that has been written so far is off the broker's disk."""
    log = service_of(broker).node.log
    end = log.last.end
    await fill(broker.client, 2)
    await until(lambda: segment_starts(log.segments.disk.path)[0] >= end)


async def held_by(client):
    return (await client.admin.status())[0].held_by
