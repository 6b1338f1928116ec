"""Three RabbitMQ nodes, with a port mapper of their own."""

import json
import os
import subprocess

from benchmarks.bench import BenchError
from benchmarks.peers.cluster import NODES, Cluster, write_properties
from benchmarks.peers.install import from_conda_forge, from_maven

VERSION = "4.2.5"
_PORTS = [5672, 5673, 5674]
_MAPPER_PORT = 4369
_ON_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"


def install():
    return from_conda_forge("rabbitmq-server", VERSION)


def install_client():
    return from_maven("rabbitmq-client", "com.rabbitmq:amqp-client:5.38.0", "org.slf4j:slf4j-simple:1.7.36")


def _name(node):
    return f"n{node}@localhost"


class RabbitMq(Cluster):
    """Configures and starts the RabbitMQ nodes."""

    def __init__(self, root):
        super().__init__(root)
        self._bin = install()
        cookie = root / ".erlang.cookie"
        cookie.touch(0o600)
        cookie.write_text(os.urandom(16).hex())
        self._variables = {
            "PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(root),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_CTL_ERL_ARGS": _ON_LOOPBACK,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _ON_LOOPBACK,
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",  # unbound, since the nodes share their cores
            "RUNNING_UNDER_SYSTEMD": "true",  # the start script then becomes the node, and does not fork it
        }

    def launch(self):
        self.spawn("epmd", [self._bin / "epmd"], self._variables)
        self.wait_for_port("epmd", _MAPPER_PORT)
        super().launch()

    def start(self, node):
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{_PORTS[node]}",
            "cluster_formation.peer_discovery_backend": "classic_config",
            **{f"cluster_formation.classic_config.nodes.{other + 1}": _name(other) for other in NODES},
            # How many unconfirmed messages a channel may have before it is held back. The default is 32.
            "quorum_queue.commands_soft_limit": 1024,
        }
        home = self.root / str(node)
        variables = {
            "RABBITMQ_NODENAME": _name(node),
            "RABBITMQ_DIST_PORT": str(_PORTS[node] + 20_000),
            "RABBITMQ_CONFIG_FILE": str(write_properties(home / "rabbitmq.conf", settings)),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(home),
            "RABBITMQ_LOG_BASE": str(home),
        }
        self.spawn(node, [self._bin / "rabbitmq-server"], self._variables | variables)

    def port(self, node):
        return _PORTS[node]

    def check_replicas(self, topic, leader):
        command = [self._bin / "rabbitmq-queues", "-n", _name(leader), "quorum_status", topic, "--formatter", "json"]
        done = subprocess.run(command, env=os.environ | self._variables, capture_output=True, text=True, check=False)
        members = [] if done.returncode else json.loads(done.stdout)
        roles = {member["Node Name"]: member["Raft State"] for member in members}
        if roles != {_name(node): "leader" if node == leader else "follower" for node in NODES}:
            raise BenchError(f"the queue's replicas are {roles}. {done.stderr}")
