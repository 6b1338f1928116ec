import sys
from pathlib import Path

# The client of RocketMQ's protocol is that of the gateway's tests.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in (".", "tests")]

from faultsuite.command import main

main(prog_name="python jepsen-style-tests")
