"""The processes of a peer's cluster."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

from benchmarks.bench import BenchError

NODES = range(3)
# A child dies with this process, however that ends.
TIED = ["setpriv", "--pdeathsig", "KILL"]
_START_S = 180


def write_properties(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


class Cluster:
    """Three brokers, numbered from 0, with their data and logs under `root`. Leaving the block kills them."""

    def __init__(self, root):
        self.root = root
        self.processes = {}

    def __enter__(self):
        try:
            self.launch()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def launch(self):
        for node in NODES:
            self.start(node)
        for node in NODES:
            self.wait_for_port(node, self.port(node))

    def start(self, node):
        raise NotImplementedError

    def port(self, node):
        raise NotImplementedError

    def address(self, node, client):
        """Return where `client`, such as "Java", connects in order to use `node`."""
        return f"127.0.0.1:{self.port(node)}"

    def check_replicas(self, topic, leader):
        """Raise unless the topic has three replicas and that leader, if the peer's client cannot tell."""

    def spawn(self, name, command, variables=None):
        with (self.root / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*TIED, *command],
                env=os.environ | (variables or {}),
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, name):
        process = self.processes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def wait_for_port(self, name, port):
        deadline = time.monotonic() + _START_S
        while self.processes[name].poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.05)
        log = (self.root / f"{name}.log").read_text(errors="replace")
        raise BenchError(f"process {name} did not open port {port}. Its log ends:\n{log[-1500:]}")
