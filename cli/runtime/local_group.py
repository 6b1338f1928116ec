"""A broker group of child processes on loopback, for `dev`, `demo`, the tests and the benchmarks."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from mqcluster.protocol.util.clock import current_clock

_STOP_TIMEOUT_S = 10.0
# These describe a real broker. With them, a local group would register with that one's name servers.
_NOT_INHERITED = (
    "MQCLUSTER_CONFIG",
    "MQCLUSTER_HTTP",
    "MQCLUSTER_NAMESRV",
    "MQCLUSTER_ROCKETMQ",
    "MQCLUSTER_ROCKETMQ_GRPC",
)


class LocalGroup:
    """Runs `mqcluster join` at each address, with its data and its log under `root`. Leaving the block stops them.

    Each broker also stops when its stdin closes, so none outlives this process, however that ends.
    """

    def __init__(
        self,
        root: Path,
        addresses: Sequence[str],
        options: Sequence[str] = (),
        own_options: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Every broker gets `options`, and what `own_options` has for its address."""
        self.root = root
        self.addresses = list(addresses)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.options = options  # for each broker that is started from now on
        self.launcher: Sequence[str] = ()  # a command that each is started through, such as `nsenter`
        self._own_options = own_options or {}

    @property
    def servers(self) -> str:
        return ",".join(self.addresses)

    def __enter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        for address in self.addresses:
            self.start(address)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.processes)

    def data_dir(self, address: str) -> Path:
        return self.root / f"broker-{address.rpartition(':')[2]}"

    def log_file(self, address: str) -> Path:
        return self.data_dir(address).with_suffix(".log")

    def start(self, address: str) -> None:
        # With -P, modules in the working directory cannot stand in for the broker's own.
        command = [*self.launcher, sys.executable, "-P", "-m", "mqcluster", "join", "--stop-with-stdin"]
        command += ["--listen", address, "--advertise", address, "--peers", self.servers]
        command += self._own_options.get(address, ())
        with self.log_file(address).open("ab") as log:
            self.processes[address] = subprocess.Popen(
                [*command, "--data-dir", str(self.data_dir(address)), *self.options],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
                start_new_session=True,  # Ctrl-C is for the parent, which stops them
            )

    def describe_end(self, address: str) -> str:
        """Say how a broker ended, with the last line of its log if it failed."""
        status = self.processes[address].returncode
        if status < 0:
            return f"The broker at {address} was ended by signal {-status}."
        if status == 0:
            return f"The broker at {address} stopped."
        last_line = self.log_file(address).read_text(errors="replace").strip().rpartition("\n")[2]
        return f"The broker at {address} failed: {last_line.removeprefix('Error: ')}"

    def kill(self, *addresses: str) -> None:
        self.stop(*addresses, signal_number=signal.SIGKILL)

    def stop(self, *addresses: str, signal_number: int = signal.SIGTERM, grace_s: float = _STOP_TIMEOUT_S) -> None:
        processes = [self.processes.pop(address) for address in addresses]
        for process in processes:
            process.send_signal(signal_number)
        deadline = current_clock().monotonic() + grace_s
        for process in processes:
            with process:  # closes its stdin, and reaps it
                try:
                    process.wait(deadline - current_clock().monotonic())
                except subprocess.TimeoutExpired:
                    process.kill()
