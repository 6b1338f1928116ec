"""RocketMQ's Java gRPC client on three of RocketMQ's brokers and its proxy."""

import time
import uuid
from contextlib import contextmanager

from benchmarks import grpc_load
from benchmarks.bench import BenchError
from benchmarks.peers.rocketmq_cluster import PROXY, RocketMq, mqadmin

_START_S = 180


@contextmanager
def _cluster(bench):
    with bench.scratch() as root, RocketMq(root) as cluster:
        give_up_at = time.monotonic() + _START_S
        while mqadmin(root, "getSyncStateSet -a 127.0.0.1:9878 -b bench").count("\nInSyncReplica:") < 3:
            if time.monotonic() > give_up_at:
                raise BenchError("RocketMQ's three brokers did not come into sync.")
        cluster.start_proxy()
        yield cluster


def rates(bench):
    root, topic = bench.shared(_cluster).root, f"bench-{uuid.uuid4().hex}"
    mqadmin(root, f"updateTopic -c bench -t {topic} -r 4 -w 4 -a +message.type=NORMAL")
    mqadmin(root, f"updateSubGroup -c bench -g {topic}")
    return grpc_load.measure(bench, PROXY, topic)
