"""The README and the guides, run block by block as a reader would.

A `python` block is saved under the name in its first line. An `sh` block's commands must succeed. In a `console`
block they must also print what is shown, where a line of `...` stands for any lines.
"""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import PATIENCE_S

from mqcluster.protocol.net.address import free_addresses, split_address

ROOT = Path(__file__).parents[2]
BROKERS = 3
GUIDES = ["tutorial", "sending", "consuming", "delays-and-transactions"]  # production.md needs three machines
# Message ids, times, and in `status` who leads, since when, and how far behind the others are.
VARYING = re.compile(r"\b[0-9a-f]{24}\b|\d{4}-\d\d-\d\dT[\d:.]+Z|led by .* of log|(leader|follower) .* ms")


def steps(page):
    """Yield (command, its shown output or None), and (file name, program) as a `Path` and text."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            name = re.match(r"# (\w+\.py)\n", block)[1]
            assert f"$ python {name}" in page or f"$ mqcluster worker {Path(name).stem}:" in page, (
                f"nothing runs {name}"
            )
            yield Path(name), block
        elif language == "console":
            yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
        else:
            assert language == "sh", f"a block of {language!r} cannot be run"
            yield from ((command, None) for command in block.splitlines())


def matches(shown, printed):
    shown, printed = (re.sub(" +", " ", VARYING.sub("*", text)) for text in (shown, printed))
    return re.fullmatch("(?:.*\n)*".join(map(re.escape, shown.split("...\n"))), printed)


def free_ports_in_a_row():
    while True:
        first = split_address(free_addresses(1)[0])[1]
        with suppress(OSError, OverflowError), ExitStack() as stack:
            for port in range(first, first + BROKERS):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class Reader:
    """Types commands in a folder of its own."""

    def __init__(self, folder, port, stack):
        self._folder, self._port, self._stack = folder, port, stack
        self._env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "MQCLUSTER_SERVERS": f"127.0.0.1:{port}",
            "PYTEST_ADDOPTS": "--collect-only",  # the README's `pytest` need not run every quick test again
        }

    def _start(self, command, folder):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(["bash", "-c", command], cwd=folder, env=self._env, text=True, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def type(self, command):
        """Return what it prints. `dev` is left running, once it has printed its addresses."""
        if command.startswith("mqcluster dev"):
            options = command.partition("#")[0].strip().removesuffix("&")
            printed = ""
            for line in self._start(f"exec {options} --port {self._port}", self._folder).stdout:
                printed += line
                if line.startswith(f"127.0.0.1:{self._port},"):
                    return printed
            pytest.fail(f"$ {command}\n{printed}")
        # `uv run` would make the environment in which this test is already running.
        bare_command = re.sub(r"^uv run (--group \w+ )?", "", command)
        process = self._start(bare_command, self._folder if bare_command == command else ROOT)
        printed = process.communicate(timeout=2 * PATIENCE_S)[0]
        assert process.returncode == 0, f"$ {command}\n{printed}"
        return printed


@pytest.mark.parametrize("page", ["README.md", *(f"docs/guides/{name}.md" for name in GUIDES)])
def test_a_reader_gets_what_is_shown(page, tmp_path):
    port, checked = free_ports_in_a_row(), 0  # the user may have a broker on the default one
    text = re.sub(r"\b940(\d)\b", lambda match: str(port + int(match[1])), (ROOT / page).read_text())
    with ExitStack() as stack:
        reader = Reader(tmp_path, port, stack)
        for step, content in steps(text):
            if isinstance(step, Path):
                (tmp_path / step).write_text(content)
                continue
            printed = reader.type(step)
            assert content is None or matches(content, printed), f"$ {step}\n{printed}\nThe page shows:\n{content}"
            checked += bool(content)
    assert checked


def test_only_what_varies_may_differ():
    shown = "id bd5637f10000000000000262\n...\npaid\n"
    assert matches(shown, "id 0123456789abcdef01234567\none\ntwo\npaid\n")
    assert not matches(shown, "id 0123456789abcdef01234567\nplaced\n")
    assert not matches("paid\n", "paid\npaid\n")
