"""Building the drivers, and talking to one."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.bench import CACHE_DIR, BenchError
from benchmarks.peers.cluster import TIED
from benchmarks.peers.install import run_tool

_HERE = Path(__file__).parent
_PATIENCE_S = 45


def _outdated(built, sources):
    return not built.exists() or built.stat().st_mtime < max(source.stat().st_mtime for source in sources)


def java_driver(name, class_path, *options):
    """Return the command that runs the driver with the class `name`."""
    classes = CACHE_DIR / "drivers" / name
    sources = [_HERE / "java" / f"{each}.java" for each in ("Driver", "Peer", "Client", name)]
    if _outdated(classes / "Driver.class", sources):
        run_tool("javac", "-proc:none", "-cp", class_path, "-d", classes, *sources)
    return ["java", "-Xmx2g", "-XX:+UseParallelGC", *options, "-cp", f"{classes}:{class_path}", "Driver", name]


def go_driver():
    binary = CACHE_DIR / "drivers" / "nats"
    if _outdated(binary, (_HERE / "go").iterdir()):
        run_tool("go", "build", "-buildvcs=false", "-o", binary, cwd=_HERE / "go")
        binary.touch()
    return [binary]


def python_driver(name):
    return [sys.executable, "-X", "faulthandler", "-m", "benchmarks.rivals.drivers.python", name]


class Driver:
    """One that hangs or dies is started again for the next request."""

    def __init__(self, command, home):
        self._command = command
        self._home = home
        self._process = None
        home.mkdir()

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _start(self):
        # RocketMQ's clients write logs under the home directory.
        variables = {"HOME": str(self._home), "JDK_JAVA_OPTIONS": f"-Duser.home='{self._home}'"}
        with (self._home / "driver.log").open("ab") as log:
            self._process = subprocess.Popen(
                [*TIED, *self._command],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        self._patience_s = _PATIENCE_S
        self.reply()

    def request(self, verb, address, topic, seconds=0, argument="-"):
        if self._process is None:
            self._start()
        self._patience_s = _PATIENCE_S + seconds
        self._process.stdin.write(f"{verb} {address} {topic} {seconds} {argument}\n".encode())

    def reply(self):
        ready = select.select([self._process.stdout], [], [], self._patience_s)[0]
        line = self._process.stdout.readline().decode().strip() if ready else ""
        if line.startswith("["):
            return json.loads(line)
        if not line:
            self._process.send_signal(signal.SIGABRT)  # Python and Go then log where they are
            self._process.wait()
            self.stop()
            log = (self._home / "driver.log").read_text(errors="replace")
            line = f"the driver {'ended' if ready else 'gave no answer'}.\n{log[-1500:]}"
        raise BenchError(line)
