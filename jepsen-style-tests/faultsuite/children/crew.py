"""A workload's child processes. Each one that ends is replaced."""

import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import trio

from faultsuite.children.journal import JournalReader
from faultsuite.cluster import CLIENTS, COMPRESSING
from faultsuite.history import Incident
from faultsuite.servers import suite_environment
from mqcluster.protocol.util.tasks import background

_POLL_S = 0.05
_LIFE_S = (3, 20)
_WAKING_S = 1.5  # for a child to act on what it believed before its pause
_VACANCY_S = (0, 0, 0.5, 1.5)


class Child:
    """One child process, and the reader of its journal."""

    def __init__(self, workload, module, dialler, options):
        cluster = workload.cluster
        self.name = workload.unique(f"{workload.name}-child")
        path = cluster.folder / "children" / f"{self.name}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.journal = JournalReader(path, workload.history)
        self.log_file = path.with_suffix(".log")
        self._workload = workload
        connection = {"servers": cluster.servers, "credentials": cluster.hosts.client_credentials}
        connection |= {"timeout": cluster.patience_s, "compress": dialler == COMPRESSING}
        orders = [str(path), workload.name, self.name, dialler, workload.rng.random(), connection, options]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, json.dumps(orders)],
                env=suite_environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    @property
    def is_running(self):
        return self.process.poll() is None

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def dismiss(self):
        self.process.stdin.close()

    def end(self):
        """Kill it if it still runs, and record how it ended."""
        self.process.kill()
        status = self.process.wait()
        history = self._workload.history
        self.dismiss()
        self.journal.catch_up()
        if status in (0, -signal.SIGKILL):
            history.begin(self._workload.name, self.name, "kill" if status else "leave").finish()
        else:
            last_words = self.log_file.read_text(errors="replace")[-600:]
            history.incidents.append(Incident("crashes", f"{self.name} exited with status {status}: {last_words}"))


class Crew:
    """A child on each client's side of the network. Until the workload stops, each is killed or leaves in time."""

    def __init__(self, workload, module, make_options):
        self.workload = workload
        self.children = []
        self.calm = False  # while it is set, the crew ends no child
        self._module = module
        self._make_options = make_options
        self._closing = False

    @asynccontextmanager
    async def working(self):
        """At the end of the block the children leave cleanly."""
        cluster = self.workload.cluster
        self._closing = False
        cluster.crews.append(self)
        try:
            async with background() as nursery:
                for dialler in CLIENTS:
                    nursery.start_soon(self._keep_filled, dialler)
                yield
                self._closing = True
                for child in self.children:
                    child.dismiss()
                await cluster.until(f"the children of {self.workload.name} to leave", lambda: not self.children)
        finally:
            cluster.crews.remove(self)

    async def _keep_filled(self, dialler):
        while not self._closing:
            self.children.append(child := Child(self.workload, self._module, dialler, self._make_options()))
            try:
                await self._watch(child)
            finally:
                child.end()
                self.children.remove(child)
            await trio.sleep(0 if self.workload.stopping else self.workload.rng.choice(_VACANCY_S))

    async def _watch(self, child):
        rng = self.workload.rng
        ends_at = trio.current_time() + rng.uniform(*_LIFE_S)
        leaves = rng.random() < 0.4
        while child.is_running:
            await trio.sleep(_POLL_S)
            child.journal.catch_up()
            if self.calm:
                ends_at = max(ends_at, trio.current_time() + _WAKING_S)
            elif trio.current_time() > ends_at and not self.workload.stopping:
                if not leaves:
                    return
                child.dismiss()
