"""A group whose brokers each have a small file system of their own."""

import subprocess
from contextlib import contextmanager

from benchmarks.bench import BenchError
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

# Mounts a tmpfs of the given size on each folder, says so, and keeps the mounts until its stdin closes.
_MOUNT = (
    'size=$1; shift; for folder; do mount -t tmpfs -o "size=$size,mode=700" none "$folder" || exit; done; echo; cat'
)


@contextmanager
def on_small_disks(root, size_bytes, options=()):
    """Start three brokers on tmpfs mounts, which only they can see and which outlast their restarts."""
    group = LocalGroup(root, free_addresses(3), options)
    folders = [group.data_dir(address) for address in group.addresses]
    for folder in folders:
        folder.mkdir(parents=True)
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh", str(size_bytes), *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mounts:
        if not mounts.stdout.readline():
            raise BenchError("small disks need a mount namespace. Allow user namespaces, or run this as root.")
        group.launcher = ["nsenter", f"--target={mounts.pid}", "--user", "--mount", "--preserve-credentials"]
        with group:
            yield group
