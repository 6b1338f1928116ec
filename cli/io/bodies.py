"""Printing messages' bodies as lines."""

import sys
from collections.abc import Sequence

from mqcluster.cli.io.terminal import printable


def join_lines(lines: Sequence[bytes]) -> bytes:
    return b"\n".join([*lines, b""])


def for_stdout(bodies: Sequence[bytes]) -> Sequence[bytes]:
    """Files and pipes get the exact bytes, and a terminal gets nothing that it would act on."""
    if not sys.stdout.isatty():
        return bodies
    return [printable(body.decode(errors="surrogateescape")).encode() for body in bodies]
