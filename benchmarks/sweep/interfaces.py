"""Timing one program, or one command, through each interface."""

import ast
import asyncio
import inspect
import subprocess
import sys
import time

import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.sweep import programs
from mqcluster import aio, blocking


class _WithoutAwait(ast.NodeTransformer):
    """Turns an async program into its blocking form."""

    def visit_Await(self, node):
        return self.visit(node.value)

    def visit_comprehension(self, node):
        node.is_async = 0
        return self.generic_visit(node)

    def _as_plain(self, node):
        plain = getattr(ast, type(node).__name__.removeprefix("Async"))
        return plain(**dict(ast.iter_fields(self.generic_visit(node))))

    visit_AsyncFunctionDef = visit_AsyncFor = visit_AsyncWith = _as_plain


def _blocking_programs():
    """An adapter around the blocking client would be timed too, so the programs themselves are rewritten."""
    tree = _WithoutAwait().visit(ast.parse(inspect.getsource(programs)))
    names = {}
    exec(compile(ast.fix_missing_locations(tree), programs.__file__, "exec"), names)
    return names


_BLOCKING = _blocking_programs()


def time_program(api, servers, program, topic, items, *, compress=False, **options):
    """Return the seconds that it takes on a client that has found the leader."""

    async def run(module):
        async with module.connect(servers, compress=compress) as client:
            await client.admin.topic(topic)
            start = time.perf_counter()
            return await program(client, topic, items, **options), time.perf_counter() - start

    if api == "blocking":
        with blocking.connect(servers, compress=compress) as client:
            client.admin.topic(topic)
            start = time.perf_counter()
            count = _BLOCKING[program.__name__](client, topic, items, **options)
            seconds = time.perf_counter() - start
    else:
        count, seconds = trio.run(run, mqcluster) if api == "trio" else asyncio.run(run(aio))
    expect(f"items that {program.__name__} handled", count, len(items))
    return seconds


def time_command(servers, *arguments):
    """The time includes starting the process."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "mqcluster", *map(str, arguments), "--servers", servers]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - start
