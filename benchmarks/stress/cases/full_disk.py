"""Disks that fill up, and the commands that free them."""

import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.small_disks import on_small_disks
from mqcluster.protocol.limits import KIB, MIB

_DISK_BYTES = 1024 * MIB
_BODY = bytes(256 * KIB)
_TIMERS = 450 * MIB // len(_BODY)
_KEPT = 100
_POLL_S = 0.1
_RECOVERY_S = 60


def _small_disks(*options):
    return lambda bench, root: on_small_disks(root, _DISK_BYTES, options)


async def _fill(scene, most, **options):
    """Send up to `most` large messages to the topic "big", among small ones to "kept". Return the latter's ids."""
    kept = []
    most = scene.bench.count(most)
    try:
        for number in range(most):
            if number % (most // _KEPT + 1) == 0:
                kept.append((await scene.client.send("kept", b"kept", queue=0)).id)
            await scene.client.send("big", _BODY, **options)
    except mqcluster.DiskFull:
        pass
    return kept


async def _seconds_until_sends_go_again(client):
    """It sends to the topic that was refused, since a small one may never have been."""
    start = trio.current_time()
    with trio.fail_after(_RECOVERY_S):
        while True:
            try:
                await client.send("big", _BODY)
                return trio.current_time() - start
            except mqcluster.DiskFull:
                await trio.sleep(_POLL_S)


async def _expect_refusal(scene, cause):
    """Keep the disks full until a refusal names its cause. At a smaller scale, they do not fill."""
    if scene.bench.scale < 1:
        return
    with trio.fail_after(_RECOVERY_S):
        while True:
            try:
                await scene.client.send("big", _BODY)
            except mqcluster.DiskFull as refusal:
                if cause in str(refusal):
                    return
                await trio.sleep(_POLL_S)


@case(
    "450 MiB of timers fall due on 1 GiB disks, sends take what room is left, and their topic is deleted",
    brokers=_small_disks("--min-free", "384MiB"),  # by default one topic is stopped before 450 MiB
    excused=(mqcluster.DiskFull,),
)
async def full_of_timers(scene):
    client = scene.client
    delay_s = scene.bench.seconds(8)
    kept = await _fill(scene, _TIMERS, delay=delay_s)
    await trio.sleep(delay_s)
    kept += await _fill(scene, _DISK_BYTES // len(_BODY))  # the room that compacting the released timers has freed
    await _expect_refusal(scene, "topic update 'big'")
    await client.admin.delete_topic("big")
    took_s = await _seconds_until_sends_go_again(client)
    async with client.subscribe("kept", start="earliest", idle=0.5) as messages:
        expect("another topic's messages", [message.id async for message in messages], kept)
    return f"sends went again {took_s:.1f} s after the deletion"


@case(
    "A consumer group holds the log until 1 GiB disks are full, and is then deleted",
    brokers=_small_disks("--retention", "1s"),
    excused=(mqcluster.DiskFull,),
)
async def full_for_a_group(scene):
    client = scene.client
    await client.admin.create_topic("big")
    await client.admin.update_group("audit", topic="big", tags="*")
    await _fill(scene, _DISK_BYTES // len(_BODY))
    await _expect_refusal(scene, "group delete 'audit'")
    await client.admin.delete_group("audit")
    return f"sends went again {await _seconds_until_sends_go_again(client):.1f} s after the deletion"
