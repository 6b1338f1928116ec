"""Bit flips, truncation and wipes, on a minority. A broker counts as faulty until it votes and has been scrubbed."""

import os
import re
from contextlib import asynccontextmanager, suppress

import trio

from faultsuite.nemeses.network import split
from faultsuite.nemeses.processes import killed
from faultsuite.nemeses.scene import Layer, nemesis
from faultsuite.seams.disk import SEGMENT_BYTES
from faultsuite.values import FILLER
from mqcluster.storage.disk import Disk
from mqcluster.storage.holes import THINNED_FILE
from mqcluster.storage.identity import IDENTITY_FILE
from mqcluster.storage.leaves import STATE_FILE
from mqcluster.storage.watermark import WATERMARK_FILE, read_watermark

PARTS = ("cold log", "cold log", "log tail", "log tail", STATE_FILE, STATE_FILE, IDENTITY_FILE, WATERMARK_FILE)
_TAIL_BYTES = 4096


def written_end(group):
    return max(read_watermark(Disk(group.data_dir(address))) or 0 for address in group.members)


async def find_log_start(group):
    """Return about where the log would start if it had no gaps."""
    if not group.truncates_log:
        return 0
    size_bytes = (await group.retry("the log's size", group.status)).log_bytes
    return written_end(group) - size_bytes


def _kept_segments(data_dir, log_start):
    """Return the log's files from `log_start` on, each with the offset at which its kept part begins."""
    paths = sorted(data_dir.glob("*.log"))
    if (data_dir / THINNED_FILE).exists():  # every file that is left has records that are kept, and holes read as zeros
        log_start = 0
    kept = {path: max(0, log_start - int(path.stem, 16)) for path in paths}
    return {path: low for path, low in kept.items() if low < SEGMENT_BYTES} or dict.fromkeys(paths[-1:], 0)


def pick_spot(data_dir, part, rng, log_start=0):
    """Return a file and an offset in it, preferring bytes that are in use."""
    kept = _kept_segments(data_dir, log_start)
    segments = list(kept) or [data_dir / STATE_FILE]
    path = {"cold log": rng.choice(segments[:-1] or segments), "log tail": segments[-1]}.get(part, data_dir / part)
    data = path.read_bytes().rstrip(b"\0") or b"\0"
    low = max(0, len(data) - _TAIL_BYTES) if part == "log tail" else min(kept.get(path, 0), len(data) - 1)
    offsets = [rng.randrange(low, len(data)) for _ in range(200)]
    return path, next((offset for offset in offsets if data[offset]), offsets[0])


def flip_bit(path, offset, bit=0):
    with path.open("r+b", buffering=0) as file:
        byte = os.pread(file.fileno(), 1, offset) or b"\0"
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << bit]), offset)


@asynccontextmanager
async def _damaged(scene, harm):
    group = scene.group
    rng = scene.rng
    notes = []
    await group.until_whole()
    log_start = await find_log_start(group)
    for victim in scene.minority():
        state = rng.choice(["running", "running", "killed", "stopped"])
        part = rng.choice(PARTS)
        if state == "stopped":
            await group.stop(victim)
        elif state == "killed":
            group.kill(victim)
        try:
            path, offset = pick_spot(group.data_dir(victim), part, rng, log_start)
            harm(path, offset)
            notes.append(f"{scene.names([victim])}, {state}: {part} ({path.name}) at byte {offset:,}")
        except FileNotFoundError:
            notes.append(
                f"{scene.names([victim])}, {state}: missed, since a truncation or a snapshot took the {part} away"
            )
        if state != "running":
            group.start(victim)
    # The leader answers the look-ups, and its index counts for no majority.
    for path in rng.sample(paths := sorted(group.data_dir(scene.leader).glob("*.index")), min(2, len(paths))):
        with suppress(FileNotFoundError):
            path, offset = pick_spot(path.parent, path.name, rng)
            harm(path, offset)
            notes.append(f"{scene.names([scene.leader])}: {path.name} at byte {offset:,}")
    yield "; ".join(notes)
    await group.until_repaired()


@nemesis(Layer.DATA)
async def bit_flip(scene):
    async with _damaged(scene, lambda path, offset: flip_bit(path, offset, scene.rng.randrange(8))) as description:
        yield description


@nemesis(Layer.DATA)
async def truncate(scene):
    async with _damaged(scene, os.truncate) as description:
        yield description


@nemesis(Layer.DATA)
async def flip_message(scene):
    """Change the bodies of old messages on the leader, which serves the reads."""
    log_start = await find_log_start(scene.group)
    offsets = []
    for path, low in list(_kept_segments(scene.group.data_dir(scene.leader), log_start).items())[:1]:
        with suppress(FileNotFoundError):  # it has just been truncated
            bodies = [match.start() for match in re.compile(FILLER + b"{8,}").finditer(path.read_bytes(), low)]
            for offset in scene.rng.sample(bodies, min(5, len(bodies))):
                flip_bit(path, offset)
                offsets.append(offset)
    yield f"{scene.names([scene.leader])}: {len(offsets)} of the oldest messages"
    await scene.group.until_repaired()


@nemesis(Layer.DATA)
async def wipe(scene):
    group = scene.group
    victims = scene.minority()
    await group.until_whole()
    with killed(scene, victims) as names:
        for victim in victims:
            group.wipe(victim)
    yield names
    await group.until_repaired()


@nemesis(Layer.DATA, alone=True)
async def wipe_witness(scene):
    """Let a minority fall behind, and leave it with only a wiped broker, which had the writes that it missed.

    If the wiped one voted, they would elect a leader without those writes.
    """
    group = scene.group
    await group.until_whole()
    brokers = scene.shuffled(leader_first=True)
    count = (len(brokers) - 1) // 2
    ahead = brokers[: -count - 1]
    witness = brokers[-count - 1]
    behind = brokers[-count:]
    with split(scene, [*ahead, witness], behind):
        await trio.sleep(0.5)
        await group.until_writable()
        group.kill(witness, *ahead)
    try:
        group.wipe(witness)
        group.start(witness)
        await group.until("the wiped broker to copy", (group.data_dir(witness) / WATERMARK_FILE).exists)
        with trio.move_on_after(2):
            await group.until_writable()
        yield f"{scene.names([witness])} wiped, {scene.names(behind)} behind, {scene.names(ahead)} killed"
    finally:
        group.start(*ahead)
    await group.until_repaired()
