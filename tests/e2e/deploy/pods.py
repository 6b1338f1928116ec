"""Does for deploy/kubernetes.yaml what Kubernetes would, with a network namespace for each pod.

It must be run in user, network and mount namespaces of its own, in an empty folder.
"""

import http.client
import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[3] / "deploy"
SERVICE, STATEFUL_SET, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = STATEFUL_SET["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
MOUNTS = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1])
DOMAIN = f"{SERVICE['metadata']['name']}.default.svc"
NAMES = [f"{STATEFUL_SET['metadata']['name']}-{number}" for number in range(STATEFUL_SET["spec"]["replicas"])]
PATIENCE_S = 60

_host_numbers = count(2)


def sh(script, **options):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


class Pod:
    """One life of a pod: a new network with a new address, the volume of its name, and the secret."""

    def __init__(self, name):
        self.name = name
        number = next(_host_numbers)
        self.ip = f"10.77.0.{number}"
        fields = {"metadata.name": name, "metadata.namespace": "default"}
        env = {}
        for each in CONTAINER["env"]:
            source = each.get("valueFrom")
            env[each["name"]] = fields[source["fieldRef"]["fieldPath"]] if source else expand(each["value"], env)
        user = POD["securityContext"]["runAsUser"]
        command = shlex.join([*ENTRYPOINT, *(expand(argument, env) for argument in CONTAINER["args"])])
        script = f"""
            echo && read cabled
            ip link set lo up && ip address add {self.ip}/24 dev eth0 && ip link set eth0 up
            mkdir -p {name} && mount --bind {name} {MOUNTS["data"]}
            mount --bind secret {MOUNTS["credentials"]} && mount -o remount,bind,ro {MOUNTS["credentials"]}
            mount -o remount,bind,ro /
            exec unshare --map-user={user} --map-group={user} {command}
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env["PATH"] = os.environ["PATH"]
        self.process = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", script], env=env, **pipes)
        self.process.stdout.readline()
        sh(f"ip link add pod{number} master pods up type veth peer name eth0 netns {self.process.pid}")
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def passes(self, probe):
        """Like the kubelet, it asks by IP address and does not check the certificate."""
        assert self.process.poll() is None, f"{self.name} has ended"
        request = CONTAINER[probe]["httpGet"]
        (port,) = (port["containerPort"] for port in CONTAINER["ports"] if port["name"] == request["port"])
        assert request["scheme"] == "HTTPS"
        options = {"context": ssl._create_unverified_context(), "timeout": CONTAINER[probe]["timeoutSeconds"]}
        try:
            with closing(http.client.HTTPSConnection(self.ip, port, **options)) as connection:
                connection.request("GET", request["path"])
                return connection.getresponse().status == 200
        except OSError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """The controller of the StatefulSet, and the DNS of its Service."""

    def __init__(self, cleanup):
        self.pods = {}
        self._cleanup = cleanup

    def start(self, name):
        self.pods[name] = Pod(name)
        self._cleanup.callback(self.pods[name].kill)

    def start_all(self):
        for name in NAMES:
            self.start(name)
            if STATEFUL_SET["spec"].get("podManagementPolicy") != "Parallel":
                self.until("readinessProbe", name)

    def until(self, probe, *names):
        give_up_at = time.monotonic() + PATIENCE_S
        for name in names:
            self._publish()
            while not self.pods[name].passes(probe):
                assert time.monotonic() < give_up_at, f"{name} never passed its {probe}"
                time.sleep(0.2)
                self._publish()

    def _publish(self):
        always = SERVICE["spec"].get("publishNotReadyAddresses")
        pods = [pod for pod in self.pods.values() if always or pod.passes("readinessProbe")]
        Path("/etc/hosts.new").write_text("".join(f"{pod.ip} {pod.name}.{DOMAIN} {DOMAIN}\n" for pod in pods))
        Path("/etc/hosts.new").replace("/etc/hosts")


def prepare():
    """Make the network, an /etc whose only source of names is `hosts`, and the secret as the kubelet lays it out."""
    sh(f"""
        ip link set lo up
        ip link add pods up type bridge && ip address add 10.77.0.1/24 dev pods
        mkdir etc && cp /etc/ld.so.cache /etc/passwd etc && mount -t tmpfs none /etc && cp etc/* /etc
        echo 'hosts: files' > /etc/nsswitch.conf && echo 'multi on' > /etc/host.conf
        mount -t tmpfs none /var/lib && mkdir {MOUNTS["data"]} {MOUNTS["credentials"]}
        mqcluster access init --hosts '*.{DOMAIN},{DOMAIN}'
        mkdir secret && mount -t tmpfs none secret && cd secret
        cp -r ../access/server ..1 && chmod 755 ..1 && chmod 644 ..1/* && ln -s ..1 ..data && ln -s ..data/* .
    """)


def main():
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{Path(shutil.which('ip')).parent}:{os.environ['PATH']}"
    os.environ["MQCLUSTER_SERVERS"] = f"{DOMAIN}:9400"
    os.environ["MQCLUSTER_CREDENTIALS"] = "access/users/admin.toml"
    prepare()
    with ExitStack() as cleanup:
        cluster = Cluster(cleanup)
        cluster.start_all()
        cluster.until("startupProbe", *NAMES)
        cluster.until("readinessProbe", *NAMES)
        sh("mqcluster produce t first --shard-key k")

        for name in reversed(NAMES):  # a rolling update
            stopped = cluster.pods.pop(name).process
            stopped.terminate()
            assert stopped.wait() == 0
            cluster.start(name)
            cluster.until("readinessProbe", name)
        sh("mqcluster produce t second --shard-key k")

        for name in NAMES:
            cluster.pods.pop(name).kill()
        cluster.start(NAMES[0])
        cluster.until("livenessProbe", NAMES[0])  # alone, it is alive but not ready
        assert not cluster.pods[NAMES[0]].passes("readinessProbe")
        assert "has no leader" in sh("! mqcluster status --check 2>&1 >/dev/null")
        for name in NAMES[1:]:
            cluster.start(name)
        cluster.until("readinessProbe", *NAMES)
        print(sh("mqcluster status --check >&2 && mqcluster consume t --idle 0"), end="")


main()
