"""Server processes: starting them, ending them, and waiting for what they should do."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import trio

import mqcluster

_POLL_S = 0.03


class Stuck(Exception):
    """The cluster did not get somewhere within the run's patience."""


def suite_environment():
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


class Patient:
    """Waits for conditions, and raises `Stuck` when the run's patience is used up."""

    def __init__(self, patience_s):
        self.patience_s = patience_s

    async def until(self, what, condition):
        async def check():
            return condition()

        await self.retry(what, check)

    async def retry(self, what, attempt):
        """Call `attempt` until it returns something true, and return that."""
        last_error = ""
        with trio.move_on_after(self.patience_s):
            while True:
                try:
                    if result := await attempt():
                        return result
                except (mqcluster.Refused, mqcluster.UnknownOutcome) as error:
                    last_error = f" (last error: {error})"
                await trio.sleep(_POLL_S)
        raise Stuck(f"waited {self.patience_s:g} s for {what}{last_error}")


class Servers(Patient):
    """Server processes of one kind, by address."""

    kind = ""

    def __init__(self, cluster, count):
        super().__init__(cluster.patience_s)
        self.cluster = cluster
        self.processes = {}
        self.may_exit = {}  # address -> the one status with which it may end by itself
        self.members = [cluster.hosts.new_address() for _ in range(count)]

    def arguments(self, address):
        """Return what Python is given to run the server."""
        raise NotImplementedError

    def log_file(self, address):
        return self.cluster.folder / f"{self.kind}-{address.rpartition(':')[2]}.log"

    def start(self, *addresses):
        hosts = self.cluster.hosts
        for address in addresses:
            with self.log_file(address).open("ab") as log:
                self.processes[address] = subprocess.Popen(
                    [*hosts.entry(address), sys.executable, *self.arguments(address), *hosts.server_options],
                    env=suite_environment(),
                    stdin=self.cluster.lifeline,
                    stdout=log,
                    stderr=log,
                )

    def is_running(self, address):
        return address in self.processes and self.processes[address].poll() is None

    def signal(self, addresses, number):
        """Signal those that run, and return them."""
        running = list(filter(self.is_running, addresses))
        for address in running:
            self.processes[address].send_signal(number)
        return running

    def kill(self, *addresses):
        """Kill those that run, and return them."""
        killed = self.signal(addresses, signal.SIGKILL)
        for address in killed:
            self.processes.pop(address).wait()
        return killed

    def crashes(self):
        statuses = {address: process.poll() for address, process in self.processes.items()}
        return {a: status for a, status in statuses.items() if status not in (None, self.may_exit.get(a))}


class NameServers(Servers):
    """The name servers of a run."""

    kind = "namesrv"

    def arguments(self, address):
        return ["-m", "mqcluster", "namesrv", "--listen", address, "--stop-with-stdin"]
