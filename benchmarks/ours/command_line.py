"""`mqcluster produce` and `mqcluster consume`, from the start of the process to its exit."""

import base64
import os
import sys
import time

import trio

from benchmarks.bench import TOPIC, chunks_of, expect
from benchmarks.ours.group import expect_stored, on_group, settled


async def _time_command(group, *arguments, stdout=None):
    start = time.perf_counter()
    await trio.run_process([sys.executable, "-m", "mqcluster", *arguments, "--servers", group.servers], stdout=stdout)
    return time.perf_counter() - start


@on_group
async def lines(bench, group, client):
    count = bench.count(1_000_000)
    source = group.root / "in.txt"
    copy = group.root / "out.txt"
    with source.open("wb") as file:
        for chunk in chunks_of(75, count):  # 100 characters in base64
            file.writelines(base64.b64encode(body) + b"\n" for body in chunk)
    os.sync()
    produce_s = await _time_command(group, "produce", TOPIC, "--file", source)
    await expect_stored(client, count)
    await settled(client)
    text = source.read_bytes()
    with copy.open("wb") as file:
        consume_s = await _time_command(group, "consume", TOPIC, "--count", str(count), stdout=file)
        expect("bytes consumed", file.tell(), len(text))
    os.sync()
    # A virtual machine can take longer to find new pages for a file than the command takes.
    start = time.perf_counter()
    (group.root / "plain.txt").write_bytes(text)
    write_s = time.perf_counter() - start
    return {"produce": count / produce_s, "consume": count / consume_s, "plain write": count / write_s}
