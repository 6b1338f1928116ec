"""RocketMQ's gRPC clients against three brokers. To run the same scenarios against real RocketMQ and its proxy:

ROCKETMQ_TARGET=real python -m benchmarks.peers.isolation pytest tests/e2e/rocketmq_grpc_clients
"""

from contextlib import contextmanager

import pytest
import trio
from e2e.rocketmq_clients.conftest import module_secret  # noqa: F401
from e2e.rocketmq_clients.targets import REAL
from e2e.rocketmq_grpc_clients.clients import COMMANDS, Driver
from support import PATIENCE_S, until

from benchmarks.ours.grpc import GrpcGroup
from benchmarks.peers import rocketmq_cluster
from benchmarks.peers.rocketmq_cluster import mqadmin
from mqcluster import blocking

MAX_RETRIES = 2


class Mqcluster:
    """Three brokers, each with a gRPC port."""

    # A message that is not acknowledged can come again this soon. RocketMQ allows no less than ten times that.
    short_invisible_s = 1

    def __init__(self, group, client):
        self.group, self.endpoints, self.client = group, group.endpoints, client

    def prepare(self, name, kind="NORMAL"):
        """Make a topic and a consumer group of this name."""
        self.client.admin.update_group(name, max_retries=MAX_RETRIES, retry_delays="100ms")

    def dead_letters(self, name):
        return len(self.client.admin.dead_letters(name))

    def kill_leader(self):
        """Each broker leads and is killed in its turn, so every client loses the one that it is connected to."""
        for address in self.group.addresses:
            self.until_all_follow()
            self.client.admin.transfer(address)
            self.group.kill(address)
            self.group.start(address)
        self.until_all_follow()

    def until_all_follow(self):
        def all_follow():
            members = self.client.admin.status()[0].members
            return [member.role in ("leader", "follower") and member.lag == 0 for member in members] == [True] * 3

        trio.run(until, all_follow)


class RealRocketMq:
    """One broker and its proxy."""

    short_invisible_s = 10
    endpoints = rocketmq_cluster.PROXY

    def __init__(self, root):
        self._root = root

    def prepare(self, name, kind="NORMAL"):
        policy = '{"type":"CUSTOMIZED","customizedRetryPolicy":{"next":[1000,1000,1000,1000,1000]}}'
        is_fifo = str(kind == "FIFO").lower()
        mqadmin(self._root, f"updateTopic -c bench -t {name} -r 1 -w 1 -a +message.type={kind}")
        mqadmin(self._root, f"updateSubGroup -c bench -g {name} -r {MAX_RETRIES} -o {is_fifo} -p {policy}")

    def dead_letters(self, name):
        queues = [line.split() for line in mqadmin(self._root, f"topicStatus -t %DLQ%{name}").splitlines()]
        return sum(int(queue[3]) for queue in queues if queue[:1] == ["bench"])

    def kill_leader(self):
        """It has only the one broker, so the scenario runs without a failover."""


@contextmanager
def _mqcluster(root):
    options = ["--transaction-timeout", "1s", "--transaction-check-interval", "1s", "--transaction-check-max", "255"]
    with GrpcGroup(root, options) as group, blocking.connect(group.servers, timeout=PATIENCE_S) as client:
        target = Mqcluster(group, client)
        target.until_all_follow()
        yield target
    assert not [log for log in root.glob("*.log") if "Traceback" in log.read_text()]


@contextmanager
def _real_rocketmq(root):
    settings = {"transactionTimeOut": 1000, "transactionCheckInterval": 1000, "transactionCheckMax": 255}
    settings |= {"enablePropertyFilter": "true", "recallMessageEnable": "true", "mappedFileSizeCommitLog": 64 << 20}
    with rocketmq_cluster.RocketMq(root, replicated=False, **settings) as cluster:
        trio.run(until, lambda: "queueDatas" in mqadmin(root, "topicRoute -t TBW102"))
        cluster.start_proxy()
        yield RealRocketMq(root)


@pytest.fixture(scope="module")
def target(module_secret, tmp_path_factory):  # noqa: F811
    with (_real_rocketmq if REAL else _mqcluster)(tmp_path_factory.mktemp("brokers")) as target:
        yield target


@pytest.fixture(scope="module", params=list(COMMANDS))
def driver(request, target, tmp_path_factory):
    with Driver(request.param, target.endpoints, tmp_path_factory.mktemp(request.param)) as driver:
        yield driver


@pytest.fixture
def name(request):
    """Of the test's topic and group."""
    return f"{request.node.callspec.id}_{request.node.originalname.removeprefix('test_')[:40]}"
