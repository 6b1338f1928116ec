"""Patches the seams, and any breakage, and then runs the real `mqcluster join`.

python -m faultsuite.launcher RUN_FOLDER ADDRESS DATA_DIR MODULE:FUNCTION,... [OPTION]...
"""

import pkgutil
import sys
import time
from pathlib import Path

from faultsuite.seams.disk import install_faulty_disk
from faultsuite.seams.network import faulty_network
from faultsuite.seams.switches import Switches
from mqcluster.cli.main import main
from mqcluster.protocol.util.clock import Clock, use_clock

_QUICK_CHECKS = (
    "--transaction-timeout=400ms",
    "--transaction-check-interval=300ms",
    "--transaction-check-max=200",
    "--state-check-interval=1s",
)


def launch(folder, address, data_dir, patches, *options):
    switches = Switches(Path(folder))
    clock = Clock(wall=lambda: time.time() + (switches.get("clock_offset_s", address) or 0))
    install_faulty_disk(switches, address, Path(data_dir))
    for patch in filter(None, patches.split(",")):
        pkgutil.resolve_name(patch)()
    with use_clock(clock), faulty_network(switches, address):
        own = ["--listen", address, "--data-dir", data_dir, "--stop-with-stdin"]
        main(["join", *own, *options, *_QUICK_CHECKS], prog_name="mqcluster")


if __name__ == "__main__":
    launch(*sys.argv[1:])
