"""The loop of `produce`: it sends each line, and keeps track of which are stored so that a failure can say."""

import json
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import trio

from mqcluster.cli.io.lines import BadInput, GivenLines, LineReader, Lines
from mqcluster.cli.io.streams import write_stdout
from mqcluster.cli.io.templates import Template
from mqcluster.cli.io.terminal import Progress, counted
from mqcluster.client.client import Client
from mqcluster.client.json_forms import receipt_json
from mqcluster.client.producer.producer import Producer
from mqcluster.client.producer.receipts import Pending, Receipt
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import format_time

# When the input pauses for this long, receipts and failures are reported without waiting for more of it.
_PAUSE_S = 0.05
# After Ctrl-C, the receipts of what was stored have this long to be written.
_LAST_RECEIPTS_S = 0.2
# The arguments of `put` that `put_many` takes as lists, and their names there.
_LISTS = {"tag": "tags", "keys": "keys", "shard_key": "shard_keys", "dedup_key": "dedup_keys"}


class _Chunk(NamedTuple):
    """The line numbers of some consecutive messages."""

    messages_before: int
    line_numbers: Sequence[int]


class ProduceRun:
    """One run of `produce`."""

    def __init__(self, topic: str, source: LineReader | GivenLines, template: Template, print_receipts: bool) -> None:
        self._topic = topic
        self._source = source
        self._template = template
        self._print_receipts = print_receipts
        self._unit = "line" if isinstance(source, LineReader) else "argument"
        self._producer: Producer | None = None
        self._last: Pending | None = None
        self._unreported: deque[Pending] = deque()
        # From the last stored message on.
        self._chunks: deque[_Chunk] = deque()
        self._read = 0

    async def send_all(self, client: Client, progress: Progress) -> None:
        try:
            async with client.producer() as self._producer:
                while (lines := await self._next_lines(self._producer, progress)) is not None:
                    self._remember(lines.numbers, self._producer.stored)
                    await self._put(self._producer, lines)
                    await self._report()
                    progress.update(f"Stored {counted(self._producer.stored, 'message')}")
        finally:
            interrupted = trio.current_effective_deadline() == -math.inf
            with trio.move_on_after(_LAST_RECEIPTS_S if interrupted else math.inf, shield=interrupted):
                await self._report()

    async def _next_lines(self, producer: Producer, progress: Progress) -> Lines | None:
        with trio.move_on_after(_PAUSE_S) as waiting:
            await self._source.wait()
        if waiting.cancelled_caught:
            await producer.flush()
            await self._report()
            progress.update(f"Stored {counted(producer.stored, 'message')}; waiting for input", now=True)
            await self._source.wait()
        return self._source.read()

    async def _put(self, producer: Producer, lines: Lines) -> None:
        template = self._template
        try:
            if self._print_receipts or not template.shared.keys() <= _LISTS.keys():
                for line in lines.texts:
                    await self._put_one(producer, *template.fill(line))
            elif template.reads_json or template.deduplicates:
                await self._put_varied(producer, lines.texts)
            else:
                lists: Any = {_LISTS[name]: [value] * len(lines.texts) for name, value in template.shared.items()}
                self._last = await producer.put_many(self._topic, lines.texts, **lists) or self._last
        except InvalidRequest as error:
            if not (self._print_receipts or template.reads_json or template.deduplicates):
                raise  # it is about the options, and not about a line
            number = self._line_of(producer._sender.put_so_far() + 1)
            raise BadInput(f"{self._unit} {number}: {error}") from None

    async def _put_one(self, producer: Producer, body: bytes, arguments: dict[str, Any]) -> None:
        self._last = await producer.put(self._topic, body, **arguments)
        if self._print_receipts:
            self._unreported.append(self._last)

    async def _put_varied(self, producer: Producer, texts: Sequence[bytes]) -> None:
        """Put lines that each have their own arguments. They go in lists, but for those that have properties."""
        bodies: list[bytes] = []
        all_arguments: list[dict[str, Any]] = []

        async def put_gathered() -> None:
            lists: Any = {plural: [each.get(name) for each in all_arguments] for name, plural in _LISTS.items()}
            self._last = await producer.put_many(self._topic, bodies, **lists) or self._last
            bodies.clear()
            all_arguments.clear()

        for line in texts:
            try:
                body, arguments = self._template.fill(line)
            except InvalidRequest:
                await put_gathered()
                raise
            if "properties" in arguments:
                if bodies:
                    await put_gathered()
                await self._put_one(producer, body, arguments)
            else:
                bodies.append(body)
                all_arguments.append(arguments)
        await put_gathered()

    async def _report(self) -> None:
        """Pass on the receipts that have come, in the order of the input."""
        await trio.lowlevel.checkpoint_if_cancelled()
        receipts = []
        while self._unreported and self._unreported[0].done and self._unreported[0].error is None:
            receipts.append(self._unreported.popleft().result())
        if receipts:
            await write_stdout("".join(map(_format_receipt, receipts)).encode())

    def _remember(self, numbers: Sequence[int], stored: int) -> None:
        while len(self._chunks) > 1 and self._chunks[1].messages_before < stored:
            self._chunks.popleft()
        if numbers:
            self._chunks.append(_Chunk(self._read, numbers))
            self._read += len(numbers)

    def _line_of(self, count: int) -> int:
        """Return the line number of the message with this number, counted from 1."""
        chunk = next(chunk for chunk in reversed(self._chunks) if chunk.messages_before < count)
        return chunk.line_numbers[count - chunk.messages_before - 1]

    def _span(self, first: int, last: int) -> str:
        unit = self._unit.capitalize()
        return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"

    def describe_failure(self) -> str:
        """Say what became of the input, after a failure."""
        stored = self._producer.stored if self._producer else 0
        unknown = self._producer.unknown if self._producer else 0
        if not stored and not unknown:
            return "Nothing was stored."
        sentences = []
        line = 0
        if stored:
            line = self._line_of(stored)
            sentences.append(f"{self._span(1, line)} {'was' if line == 1 else 'were'} stored.")
        if unknown:
            first = line + 1
            line = self._line_of(stored + unknown)
            sentences.append(f"{self._span(first, line)} may or may not be stored.")
        return " ".join([*sentences, f"Nothing from {self._unit} {line + 1} on was stored."])

    def describe_success(self) -> str:
        """Say what was stored, after a success."""
        duplicates = self._producer.duplicates if self._producer else 0
        text = f"Stored {counted(self._read - duplicates, 'message')} in {self._topic}"
        if duplicates:
            text += f", and skipped {duplicates:,} that --dedup-key shows to be stored already"
        if self._read == 1 and self._last is not None:
            receipt = self._last.result()
            text += f": id {receipt.id}" + (f", due at {format_time(receipt.due_at)}" if receipt.due_at else "")
        return text + "."


def _format_receipt(receipt: Receipt) -> str:
    return json.dumps(receipt_json(receipt)) + "\n"
