"""Building and running the programs that use RocketMQ's own clients. What is built goes to the benchmarks' cache."""

import hashlib
import os
import platform
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote_plus

import pytest

from benchmarks.bench import CACHE_DIR
from benchmarks.peers.cluster import TIED
from benchmarks.peers.install import from_maven, run_tool

HERE = Path(__file__).parent
# Each version's artifacts and source folders. In 5.x the signing of requests is part of the client.
VERSIONS = {
    "4.9.8": (("client", "acl", "tools"), ("java",)),
    "5.5.1": (("client", "tools"), ("java", "java5")),
}
# Scenarios wait their turn, and one that fails may take 40 s to say so.
_PATIENCE_S = 240
_JDK = 17
_SPRING_STARTER = "2.3.6"
# On a loaded machine, a JVM can stand still for longer than the default of 3 s. The others make it start sooner.
_JVM_OPTIONS = (
    "-Dcom.rocketmq.remoting.client.connect.timeout=40000",
    *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"),
)


def require(*tools):
    if missing := [tool for tool in tools if shutil.which(tool) is None]:
        pytest.skip(f"RocketMQ's clients need {' and '.join(missing)}")


def require_jdk():
    require("java", "javac", "mvn")
    for tool in ("java", "javac"):
        said = subprocess.check_output([tool, "-version"], stderr=subprocess.STDOUT, text=True)
        # Such as 'javac 17.0.15' or 'openjdk version "1.8.0_452"', perhaps after a note on options.
        version = re.search(r'^(?:javac |\w+ version ")(\d+)', said, re.MULTILINE)
        if int(version[1]) < _JDK:
            pytest.skip(f"RocketMQ's clients need JDK {_JDK} or later, and {tool} is older")


def _sources(version):
    return sorted(source for folder in VERSIONS[version][1] for source in (HERE / folder).glob("*.java"))


def cases_of(*classes):
    """Return (version, "Class.method", header) for each scenario of those classes."""
    return [
        (version, f"{name}.{method}", header)
        for name in classes
        for version in VERSIONS
        for source in _sources(version)
        if source.stem == name
        for method in re.findall(r"^    static void (\w+)\(Scene scene\)", source.read_text(), re.MULTILINE)
        for header in ("json", "binary")
    ]


def built(name, sources, build):
    """Return what `build(path)` makes of `sources`. It is named after their content, so checkouts can share it."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    path = CACHE_DIR / "rocketmq-programs" / f"{name}-{digest}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        build(draft)
        shutil.move(draft, path)
    return path


def class_path(version):
    require_jdk()
    artifacts = [f"org.apache.rocketmq:rocketmq-{part}:{version}" for part in VERSIONS[version][0]]
    return _compiled(version, _sources(version), from_maven(f"rocketmq-client-{version}", *artifacts))


def _compiled(name, sources, jars):
    """Return a class path with the sources' classes and the jars."""
    javac = ["javac", "-proc:none", "-encoding", "UTF-8", "-cp", jars, *sources]
    return f"{built(name, sources, lambda path: run_tool(*javac, '-d', path))}:{jars}"


def spring_command(name_servers, home):
    require_jdk()
    starter = f"org.apache.rocketmq:rocketmq-spring-boot-starter:{_SPRING_STARTER}"
    jars = from_maven(f"rocketmq-spring-{_SPRING_STARTER}", starter)
    properties = {
        "user.home": home,
        "rocketmq.name-server": name_servers,
        "rocketmq.producer.group": "spring",
        "rocketmq.producer.send-message-timeout": 40_000,
    }
    options = [f"-D{name}={value}" for name, value in properties.items()]
    return ["java", *options, *_JVM_OPTIONS, "-cp", _compiled("spring", [HERE / "spring/Shop.java"], jars), "shop.Shop"]


def python_cpp_command():
    """It gets an environment of its own, since the gRPC client's package is also named `rocketmq`."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the C++-based Python client is run only on Linux for x86-64")
    requirements = HERE / "python_cpp/requirements.txt"

    def install(path):
        run_tool(sys.executable, "-m", "venv", path)
        run_tool(path / "bin/python", "-m", "pip", "install", "--only-binary", ":all:", "-r", requirements)

    environment = built(f"python-{platform.python_version()}", [requirements], install)
    return [environment / "bin/python", "-I", HERE / "python_cpp/program.py"]


def output_of(command, home):
    """Run a program to its end, and return the lines that it prints. Its client's logs go under `home`."""
    environment = os.environ | {"HOME": str(home)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def go_program(folder=HERE / "go"):
    require("go")
    build = ["go", "build", "-buildvcs=false", "-o"]
    return built("go", sorted(folder.iterdir()), lambda path: run_tool(*build, path, cwd=folder))


class Jvm:
    """Runs scenarios against `target`, side by side. The client's logs and offset files go under `home`."""

    def __init__(self, version, target, home):
        self.version, self._home = version, home
        self._events = defaultdict(queue.SimpleQueue)
        properties = {"user.home": home, "rocketmq.namesrv.addr": target.name_servers, "brokers": target.brokers}
        options = [f"-D{name}={value}" for name, value in (properties | target.client_properties).items()]
        with (home / "jvm.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*TIED, "java", *options, *_JVM_OPTIONS, "-cp", class_path(version), "Main"],
                env=os.environ | {f"SECRET_OF_{user}": secret for user, secret in target.secrets.items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()
            self._reader.join()

    def name_of(self, scenario, header="json"):
        """Return the name of the scenario's topic and groups."""
        return f"{scenario}-{self.version}-{header}".replace(".", "_")

    def start(self, scenario, header="json"):
        run = Run(self, self.name_of(scenario, header))
        self._events[run.name] = queue.SimpleQueue()
        self.tell(f"{run.name} {scenario} {header}")
        return run

    def tell(self, line):
        print(line, file=self._process.stdin, flush=True)

    def expect(self, name, wanted):
        event, text = self._events[name].get(timeout=_PATIENCE_S)
        if event != wanted:
            pytest.fail(f"{name} {event}: {text}\nThe client's logs are in {self._home}", pytrace=False)
        return text

    def _read(self):
        for line in self._process.stdout:
            name, event, text = line.rstrip("\n").split(" ")
            self._events[name].put((event, unquote_plus(text)))
        for events in list(self._events.values()):
            events.put(("was cut short", "the JVM ended"))


class Run:
    """A scenario that has been started."""

    def __init__(self, jvm, name):
        self._jvm, self.name = jvm, name

    def meet(self):
        """Wait until it calls `Scene.meet`, and return what it says there. It then waits for `go_on`."""
        return self._jvm.expect(self.name, "met")

    def go_on(self):
        self._jvm.tell(self.name)

    def expect_pass(self):
        self._jvm.expect(self.name, "passed")
