import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from support import PATIENCE_S

from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses


class Shell:
    """Runs `mqcluster` as a user would. Leaving `stack` ends what is still running."""

    command = (sys.executable, "-m", "mqcluster")

    def __init__(self, stack, root):
        self.servers = ""
        self._stack, self._root = stack, root

    def start(self, *arguments, env=(), prefix=(), **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        env = os.environ | {"MQCLUSTER_SERVERS": self.servers, "TMPDIR": str(self._root)} | dict(env)
        process = subprocess.Popen([*prefix, *self.command, *map(str, arguments)], env=env, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def finish(self, process, status=0, stdin=None):
        """Wait for the end, check the status, and return stdout as bytes and stderr as text."""
        out, err = process.communicate(stdin, timeout=2 * PATIENCE_S)
        err = (err or b"").decode()
        assert process.returncode == status, err
        assert "Traceback" not in err
        assert "a bug in mqcluster" not in err
        return out, err

    def run(self, *arguments, status=0, stdin=None, **options):
        return self.finish(self.start(*arguments, **options), status, stdin)

    def fail(self, *arguments, status=1, **options):
        return self.run(*arguments, status=status, **options)[1]

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options)[0])

    def bodies(self, topic):
        return self.run("consume", topic, "--idle", "0")[0].split(b"\n")[:-1]

    def records(self, topic):
        out, _ = self.run("consume", topic, "--idle", "0", "--format", "jsonl")
        return [json.loads(line) for line in out.decode().splitlines()]

    def group(self, size, options=()):
        """Start a group, and make it the servers of later commands."""
        group = self._stack.enter_context(LocalGroup(self._root / "group", free_addresses(size), options))
        self._stack.callback(lambda: group.kill(*group.processes))
        self.servers = group.servers
        return group

    def roles(self):
        return {member["address"]: member["role"] for member in self.json("status")["groups"][0]["members"]}

    def leader(self):
        return self.until(lambda: self.json("status")["groups"][0]["leader"])

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result


@pytest.fixture
def shell(tmp_path):
    with ExitStack() as stack:
        yield Shell(stack, tmp_path)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared-broker")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
            group = stack.enter_context(LocalGroup(root, free_addresses(1)))
        yield group.servers
    shutil.rmtree(root)


@pytest.fixture
def mq(shell, shared_broker):
    """A shell whose commands go to one broker, which the tests share."""
    shell.servers = shared_broker
    return shell


@pytest.fixture
def topic(request):
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in request.node.name)[-100:]
