"""Loading a broker from RocketMQ's Java gRPC client."""

import json
import subprocess
from pathlib import Path

from benchmarks.bench import BenchError
from benchmarks.peers.cluster import TIED
from benchmarks.peers.rocketmq_cluster import install_grpc_client

_SECONDS = 10


def measure(bench, endpoints, topic):
    """The consumer group has the topic's name."""
    with bench.scratch() as home:
        java = ["java", f"-Duser.home={home}", "-cp", install_grpc_client(), Path(__file__).with_name("Load.java")]
        command = [*TIED, *java, endpoints, topic, str(bench.seconds(_SECONDS))]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"the Java client failed: {done.stderr[-1500:]}")
    return json.loads(done.stdout.splitlines()[-1])
