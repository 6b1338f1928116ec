"""Splitting a stream into numbered lines, a big chunk at a time."""

import codecs
import gzip
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from typing import NamedTuple

import trio

from mqcluster.cli.io.chunks import chunks_of
from mqcluster.protocol.errors import Error
from mqcluster.protocol.limits import MIB

# Splitting such text at newline bytes would garble every line. UTF-32 is first, since its mark starts like UTF-16's.
_WIDE_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_GZIP_START = b"\x1f\x8b\x08"


class BadInput(Error):
    """The input cannot be read any further."""


class Lines(NamedTuple):
    """Some lines of the input, each with its number."""

    numbers: Sequence[int]
    texts: Sequence[bytes]


class LineReader:
    """Yields the lines that are not blank, without their line ends or a leading byte-order mark."""

    def __init__(self, file: BufferedIOBase, limit_bytes: int) -> None:
        self._chunks = chunks_of(file)
        self._limit_bytes = limit_bytes
        self._partial = bytearray()
        self._next_number = 1
        self._ended = False

    async def wait(self) -> None:
        """Wait until `read` will not block."""
        if self._ended:
            await trio.lowlevel.checkpoint()
        else:
            await self._chunks.wait()

    def read(self) -> Lines | None:
        """Return the whole lines that have arrived, which may be none; or None at the end."""
        if self._ended:
            return None
        try:
            chunk = self._chunks.read()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadInput(f"the file is not gzip, or is damaged ({error}). Get a whole copy.") from None
        self._ended = not chunk
        if chunk and b"\n" not in chunk:
            self._partial += chunk
            self._check_size(len(self._partial) - len(codecs.BOM_UTF8 + b"\r"))
            return Lines((), ())
        data = b"".join((self._partial, chunk))
        if self._next_number == 1:
            _check_start(data, is_all=self._ended)
            data = data.removeprefix(codecs.BOM_UTF8)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        texts = data.split(b"\n")
        if chunk:
            self._partial = bytearray(texts.pop())
        self._check_size(len(texts[0]))  # the others fit in one chunk
        numbers = range(self._next_number, self._next_number + len(texts))
        self._next_number = numbers.stop
        if all(map(bytes.strip, texts)):
            return Lines(numbers, texts)
        kept = [number for number, text in zip(numbers, texts, strict=True) if text.strip()]
        return Lines(kept, [texts[number - numbers.start] for number in kept])

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limit_bytes:
            raise BadInput(
                f"line {self._next_number}: it is over the limit of {self._limit_bytes // MIB} MiB. "
                "Split it, or store it elsewhere and send a reference."
            )


def _check_start(data: bytes, *, is_all: bool) -> None:
    """Refuse input that newline bytes do not divide into its lines. `is_all` means that it ended without one."""
    for encoding, marks in _WIDE_MARKS.items():
        if data.startswith(marks):
            raise BadInput(f"the input is {encoding}. Convert it first, with: iconv -f {encoding} -t UTF-8")
    if data.startswith(_GZIP_START):
        raise BadInput(
            "the input is compressed with gzip. Pipe it through gunzip, or give --file a name ending in .gz."
        )
    if is_all and b"\r" in data.strip():
        raise BadInput(
            "the input has carriage returns but no newline. If they end its lines, convert it with: tr '\\r' '\\n'. "
            "If it is one message, end it with a newline."
        )


class GivenLines:
    """Bodies from the command line, read like a stream. Each is taken as it is, even if blank."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._lines: Lines | None = Lines(range(1, len(texts) + 1), texts)

    async def wait(self) -> None:
        await trio.lowlevel.checkpoint()

    def read(self) -> Lines | None:
        lines = self._lines
        self._lines = None
        return lines
