"""What people read: notes, tables and progress. Text that came from users never acts on the terminal."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Self

import click

from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.clock import current_clock

# Control characters but tab and newline, line separators, bidirectional overrides, and bytes that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CLEAR_LINE = "\r\x1b[K"
_PROGRESS_PERIOD_S = 0.25


def printable(text: str) -> str:
    """Replace with an escape each character that a terminal would act on."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode().replace("\\udc", "\\x"), text)


def one_line(text: str) -> str:
    """Like `printable`, for text that must not pass for further rows or columns."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str) -> None:
    """Write a note to stderr, over any line of progress."""
    click.echo((_CLEAR_LINE if sys.stderr.isatty() else "") + printable(text), err=True)


def show(text: str) -> None:
    """Write a line of the command's result to stdout."""
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(json.dumps(value))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    click.echo("\n".join(format_table(headings, rows)))


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return lines of aligned columns, with those that hold numbers to the right, and None as a dash."""
    columns = []
    for column in zip(headings, *rows, strict=True):
        cells = [_format_cell(cell) for cell in column]
        align = str.rjust if any(isinstance(cell, int) for cell in column) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _format_cell(cell: object) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, int):
        return f"{cell:,}"
    return one_line(str(cell))


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a count with its noun, as in "1 message" or "2,000 messages"."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_size(size_bytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes >= KIB**power:
            return f"{size_bytes / KIB**power:.1f} {unit}"
    return counted(size_bytes, "byte")


class Progress:
    """One line on stderr that is rewritten as long work goes on, if stderr is a terminal."""

    def __init__(self, *, wanted: bool = True) -> None:
        self._wanted = wanted and sys.stderr.isatty()
        self._shown = False
        self._started = self._shown_at = current_clock().monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            click.echo(_CLEAR_LINE, err=True, nl=False)

    def show_bytes(self, doing: str, done_bytes: int) -> None:
        self.update(f"{doing}: {format_size(done_bytes)}")

    def update(self, text: str, *, now: bool = False) -> None:
        moment = current_clock().monotonic()
        if self._wanted and (now or moment - self._shown_at >= _PROGRESS_PERIOD_S):
            self._shown = True
            self._shown_at = moment
            line = f"{text} ({moment - self._started:.0f} s)"
            click.echo(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], err=True, nl=False)
