"""RocketMQ's published gRPC clients, each behind a small driver, so that a scenario is written once for all.

A driver reads lines of the form `CALL name=value&...`. It answers each with any number of lines `> message ...`, and
then `> ok ...` or `> error text=...`. Its checker commits a body that ends in "commit". Its listener fails a message as
many times as the property `failures` says.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode

from e2e.rocketmq_clients.programs import built, go_program, require_jdk

from benchmarks.peers.cluster import TIED
from benchmarks.peers.install import run_tool
from benchmarks.peers.rocketmq_cluster import install_grpc_client

HERE = Path(__file__).parent
PATIENCE_S = 90


class CallFailed(Exception):
    """The client raised an error."""


def _java(home):
    require_jdk()
    jars, source = install_grpc_client(), HERE / "Driver.java"
    classes = built("grpc", [source], lambda path: run_tool("javac", "-proc:none", "-cp", jars, source, "-d", path))
    options = [f"-Duser.home={home}", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"]
    return ["java", *options, "-cp", f"{classes}:{jars}", "Driver"]


COMMANDS = {
    "python": lambda home: [sys.executable, "-P", HERE / "driver.py"],
    "java": _java,
    "go": lambda home: [go_program(HERE / "go")],
}


class Driver:
    """One client's process. Its logs go under `home`."""

    def __init__(self, language, endpoints, home):
        self.language = language
        command = [*TIED, *COMMANDS[language](home), endpoints]
        with (home / "driver.log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | {"HOME": str(home), "rocketmq.client.logRoot": str(home)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def call(self, name, **fields):
        """Return the answer's fields, and as `messages` those that came before it."""
        print(name, urlencode(fields), file=self._process.stdin, flush=True)
        messages = []
        for line in self._process.stdout:
            if line.startswith("> "):
                kind, _, query = line[2:].strip().partition(" ")
                answer = SimpleNamespace(**dict(parse_qsl(query, keep_blank_values=True)))
                if kind == "error":
                    raise CallFailed(answer.text)
                if kind == "ok":
                    answer.messages = messages
                    return answer
                messages.append(answer)
        raise AssertionError("the driver has ended")

    def persist(self, name, **fields):
        """Repeat a call until it succeeds, as a program does while its client connects to another broker."""
        give_up_at = time.monotonic() + PATIENCE_S
        while True:
            try:
                return self.call(name, **fields)
            except CallFailed:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(0.1)

    def gather(self, name, is_enough, **fields):
        """Repeat a call until the messages that it has given are enough, and return them."""
        messages, give_up_at = [], time.monotonic() + PATIENCE_S
        while not is_enough(messages):
            assert time.monotonic() < give_up_at, messages
            messages += self.persist(name, **fields).messages
        return messages
