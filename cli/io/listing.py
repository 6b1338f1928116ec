"""Printing a list of any length, a page at a time."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from mqcluster.cli.io.streams import write_stdout
from mqcluster.cli.io.terminal import format_table, say

T = TypeVar("T")


async def show_pages(
    pages: AsyncGenerator[list[T], None],
    describe: Callable[[T], dict[str, Any]],
    columns: Sequence[str],
    *,
    as_json: bool,
    if_empty: str,
) -> None:
    """Print each item's description as a line of JSON, or the fields named in `columns` as a table."""
    headings = [column.upper().replace("_", " ") for column in columns]
    first = True
    with suppress(BrokenPipeError):
        async with aclosing(pages):
            async for page in pages:
                if not (records := [describe(item) for item in page]):
                    continue
                if as_json:
                    lines = [json.dumps(record) for record in records]
                else:
                    rows = [[record[column] for column in columns] for record in records]
                    lines = format_table(headings, rows)
                    if not first:
                        del lines[0]  # the headings
                first = False
                await write_stdout("".join(f"{line}\n" for line in lines).encode())
    if first and not as_json:
        say(if_empty)
