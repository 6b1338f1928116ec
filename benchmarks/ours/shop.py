"""A shop: processes on the blocking client each await keyed, deduplicated sends, while two groups consume."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import trio

from benchmarks.bench import TOPIC, BenchError
from benchmarks.ours import shop_process
from benchmarks.ours.group import on_group
from benchmarks.ours.shop_process import GROUPS, TILLS, shop_figures

_SHOP_S = 30
_LEAD_S = 0.5


async def _report(process):
    if not (line := await trio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True)):
        raise BenchError("a process of the shop has failed")
    return json.loads(line)


async def run_shop(servers, topic, seconds):
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-P", shop_process.__file__, servers, topic, *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        groups = [start(f"{topic}-{group}") for group in GROUPS]
        tills = [start() for _ in range(TILLS)]
        for process in tills + groups:
            await _report(process)
        start_at = time.monotonic() + _LEAD_S
        for till in tills:
            till.stdin.write(json.dumps([start_at, seconds]).encode() + b"\n")
            till.stdin.flush()
        reports = [await _report(process) for process in tills + groups]
    return shop_figures(start_at, reports[:TILLS], reports[TILLS:])


@on_group
async def shop(bench, group, client):
    return await run_shop(group.servers, TOPIC, bench.seconds(_SHOP_S))
