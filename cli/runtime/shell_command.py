"""`consume --exec`: running a shell command for a message."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from mqcluster.cli.io.streams import write_to
from mqcluster.client.json_forms import message_json
from mqcluster.client.message import Message
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.platforms import IS_WINDOWS

_STOP_GRACE_S = 0.25
_TAIL_BYTES = 800
# A command may leave a child behind that holds its stderr open, so the end of the stream is not waited for.
_EXIT_CHECK_S = 0.25


class Failure(NamedTuple):
    """How a command failed, as in "exited with status 1", and the end of what it wrote to stderr."""

    how: str
    stderr_tail: str = ""


async def run_for(command: str, message: Message) -> Failure | None:
    """Run `command` with the body on its stdin. Return how it failed, or None if it succeeded.

    The message reaches it only through stdin and the environment, so the shell never reads it as code.
    """
    run = partial(
        trio.run_process,
        command,
        shell=True,
        stdin=message.body,
        stderr=subprocess.PIPE,
        env=os.environ | _variables(message),
        check=False,
    )
    if not IS_WINDOWS:  # which has no process groups, so there only the shell is ended
        run = partial(run, process_group=0, deliver_cancel=_stop)
    async with trio.open_nursery() as nursery:
        try:
            process = await nursery.start(run)
        except OSError as error:
            return Failure(f"could not start ({error.strerror})")
        tail = await _relay_stderr(process)
    if not (status := process.returncode):
        return None
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return Failure(how, tail.decode(errors="replace").strip())


async def _relay_stderr(process: trio.Process) -> bytes:
    """Pass the command's stderr on, and return the end of it."""
    assert process.stderr is not None
    tail = b""
    exited = False
    async with process.stderr as stream:
        while not exited:
            exited = process.returncode is not None
            with trio.move_on_after(_EXIT_CHECK_S) as waiting:
                chunk = await stream.receive_some(MIB)
            if waiting.cancelled_caught:
                continue
            if not chunk:
                break
            tail = (tail + chunk)[-_TAIL_BYTES:]
            with suppress(OSError):  # a log that cannot be written does not undo the command's work
                await write_to(sys.stderr.fileno(), bytes(chunk))
    return tail


def _variables(message: Message) -> dict[str, str]:
    """The values are UTF-8, like `--format jsonl`, since the locale may have no way to spell them."""
    variables = {}
    for name, value in message_json(message, with_body=False).items():
        if value is None:
            text = ""
        elif isinstance(value, str):
            text = value
        else:
            text = json.dumps(value, ensure_ascii=False)
        text = text.replace("\0", "\\x00")  # no variable holds a NUL
        variables[f"MQCLUSTER_MESSAGE_{name.upper()}"] = os.fsdecode(text.encode())
    return variables


async def _stop(process: trio.Process) -> None:
    """End the shell and all that it started. Trio cancels this as soon as the shell has exited."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        await trio.sleep(_STOP_GRACE_S)
        os.killpg(process.pid, signal.SIGKILL)
