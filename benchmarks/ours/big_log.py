"""One log, grown to 10 GB: memory and restarts at 1 GB and 10 GB, and a snapshot at 5 GB on the way."""

import os
import shutil
import time

from benchmarks.bench import GB, MB, TOPIC, chunks_of, once
from benchmarks.ours.group import expect_stored, on_group, put_all, settled
from benchmarks.ours.memory import memory_mb, peaks_mb
from mqcluster.protocol.net.address import free_addresses

_BODY_BYTES = 1024
# Each restart follows this much load, so it has a tail to replay.
_TAIL_BYTES = 50 * MB


@once
@on_group
async def grow(bench, group, client):
    bench.need_space(31 * GB + 6 * bench.runs * _TAIL_BYTES)
    results = {"fill MB at 1": await _fill(group, client, bench.count(GB))}
    results["restart s at 1"], results["restart MB at 1"] = await _restarts(bench, group, client)
    halfway_mb = await _fill(group, client, bench.count(5 * GB))
    snapshots = [await _install_snapshot(bench, group, client) for _ in range(bench.runs)]
    results |= {key: [snapshot[key] for snapshot in snapshots] for key in snapshots[0]}
    results["fill MB at 10"] = max(halfway_mb, await _fill(group, client, bench.count(10 * GB)))
    results["restart s at 10"], results["restart MB at 10"] = await _restarts(bench, group, client)
    return results


async def _fill(group, client, log_bytes):
    """Grow the log to that size, and return the peak memory of the largest broker."""
    missing_bytes = log_bytes - (await settled(client)).log_bytes
    async with peaks_mb(group) as peaks:
        await _append(client, missing_bytes)
        await settled(client)
    return max(peaks.values())


async def _append(client, size_bytes):
    before = (await client.admin.topic(TOPIC)).messages
    count, _ = await put_all(client, chunks_of(_BODY_BYTES, size_bytes // _BODY_BYTES))
    await expect_stored(client, before + count)


async def _restarts(bench, group, client):
    """Kill the leader, and time it until it leads again, stores a message and reads the oldest."""
    times_s = []
    memories_mb = []
    for _ in range(bench.runs):
        await _append(client, bench.count(_TAIL_BYTES))
        address = (await settled(client)).leader
        start = time.perf_counter()
        group.kill(address)
        group.start(address)
        await settled(client)
        await client.admin.transfer(address)
        await client.send(TOPIC, b"back")
        async with client.subscribe(TOPIC) as messages:
            await anext(messages)
        times_s.append(time.perf_counter() - start)
        memories_mb.append(memory_mb(group.processes[address]))
    return times_s, memories_mb


async def _install_snapshot(bench, group, client):
    status = await settled(client)
    (address,) = free_addresses(1)
    copy_s = _time_copy(bench, group.data_dir(status.leader), status.log_bytes)
    async with peaks_mb(group) as peaks:
        start = time.perf_counter()
        group.start(address)
        await settled(client, brokers=4)
        snapshot_s = time.perf_counter() - start
    await client.admin.leave(address)
    group.kill(address)
    shutil.rmtree(group.data_dir(address))
    log_mb = status.log_bytes / MB
    newcomer_mb = peaks.pop(address)
    return {
        "seed MB/s": log_mb / snapshot_s,
        "copy MB/s": log_mb / copy_s,
        "seeded MB": newcomer_mb,
        "seeding MB": max(peaks.values()),
    }


def _time_copy(bench, data_dir, left_bytes):
    """Copy the used part of the segments. Unlike copy_file_range, sendfile never shares blocks with the source."""
    with bench.scratch() as target:
        start = time.perf_counter()
        for segment in sorted(data_dir.glob("*.log")):
            with segment.open("rb") as source, (target / segment.name).open("wb") as copy:
                while left_bytes and (sent := os.sendfile(copy.fileno(), source.fileno(), None, min(left_bytes, GB))):
                    left_bytes -= sent
                os.fsync(copy.fileno())
        return time.perf_counter() - start
