"""What one user feels beside another, who sends far more than its quota."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import mqcluster
from benchmarks.bench import MB, expect
from benchmarks.ours.group import on_group
from benchmarks.ours.isolation import beside

_OVERLOAD = 10
# By then the flood has used up its burst, and its client has filled its buffer.
_WARM_UP_S = 2


@on_group
async def _measure(bench, group, admin, users, quota_mb):
    async with mqcluster.connect(group.servers, credentials=users / "calm.toml") as client:
        with patch.dict(os.environ, MQCLUSTER_CREDENTIALS=str(users / "flooder.toml")):
            probe = partial(client.send, "probe")
            figures = await beside("flood", bench, group, client, probe, _OVERLOAD * quota_mb, warm_up_s=_WARM_UP_S)
    (status,) = await admin.admin.status()
    expect("who is slowed", [slowed.user for slowed in status.slowed], ["flooder"])
    return figures


def flood(bench, quota_mb):
    """Both users are on TLS, which users need."""
    with bench.scratch() as root:
        for command in (
            ["access", "init", "--hosts", "127.0.0.1"],
            ["user", "add", "calm", "--produce", "probe"],
            ["user", "add", "flooder", "--produce", "flood", "--send-rate", str(quota_mb * MB)],
        ):
            arguments = [sys.executable, "-m", "mqcluster", *command, "--dir", root]
            subprocess.run(arguments, check=True, capture_output=True)
        with patch.dict(os.environ, MQCLUSTER_CREDENTIALS=str(root / "server")):
            return _measure(bench, root / "users", quota_mb)
