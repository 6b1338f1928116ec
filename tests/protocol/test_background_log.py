"""A server goes on while nobody reads its stderr."""

import logging
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from support import PATIENCE_S

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util import background_log
from mqcluster.protocol.util.background_log import BackgroundHandler

EMBEDDING = """
import logging, sys, mqcluster.blocking
with mqcluster.blocking.embed(sys.argv[1], listen="127.0.0.1:0") as broker:
    logging.getLogger("mqcluster.cluster").warning("a warning")
    broker.client.send("t", b"")
"""


@contextmanager
def full_pipe():
    """Give a pipe's two ends, as text files. It is full of empty lines."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    with suppress(BlockingIOError):
        while True:
            os.write(write_fd, b"\n" * 4096)
    os.set_blocking(write_fd, True)
    with open(write_fd, "w") as writer, open(read_fd) as reader:
        yield reader, writer


@pytest.mark.parametrize("is_blocking", [True, False])
def test_lines_past_the_bound_are_dropped_counted_and_then_mentioned(monkeypatch, is_blocking):
    monkeypatch.setattr(background_log, "MAX_QUEUED_BYTES", 100)
    monkeypatch.setattr(BackgroundHandler, "dropped_lines", 0)
    handler = BackgroundHandler()
    with full_pipe() as (reader, writer), monkeypatch.context() as patch:
        os.set_blocking(writer.fileno(), is_blocking)
        patch.setattr(sys, "stderr", writer)
        for number in range(50):
            handler.handle(logging.makeLogRecord({"msg": f"line {number:04}"}))
        assert BackgroundHandler.dropped_lines == 40
        lines = filter(str.strip, reader)
        assert [next(lines) for _ in range(10)] == [f"line {number:04}\n" for number in range(10)]
        assert re.match("40 log lines were dropped", next(lines))
        handler.flush()  # a line counts against the bound until just after it is written
        handler.handle(logging.makeLogRecord({"msg": "and on"}))
        assert next(lines) == "and on\n"


async def test_a_broker_and_a_name_server_serve_and_stop_with_a_full_pipe_on_stderr(tmp_path):
    name_server, broker = free_addresses(2)
    commands = [
        ["namesrv", "--listen", name_server],
        ["join", "--listen", broker, "--data-dir", tmp_path / "broker", "--namesrv", name_server],
    ]
    with full_pipe() as (_, stderr):
        servers = [subprocess.Popen([sys.executable, "-m", "mqcluster", *each], stderr=stderr) for each in commands]  # noqa: ASYNC220
        try:
            async with mqcluster.connect(name_server, timeout=PATIENCE_S) as client:
                assert (await client.send("t", b"")).offset == 0
            for server in servers:
                server.terminate()
            assert [server.wait(PATIENCE_S) for server in servers] == [0, 0]
        finally:
            for server in servers:
                server.kill()


def test_a_program_that_sets_up_no_logging_is_not_held_up_by_its_embedded_broker(tmp_path):
    with full_pipe() as (_, stderr):
        subprocess.run([sys.executable, "-c", EMBEDDING, tmp_path], stderr=stderr, timeout=PATIENCE_S, check=True)


def test_a_warning_is_written_only_if_the_program_has_no_handler_of_its_own(monkeypatch, capsys):
    background_log.install_last_resort()
    for handlers, expected in (([logging.NullHandler()], ""), ([], "a warning\n")):
        with monkeypatch.context() as patch:
            patch.setattr(logging.getLogger(), "handlers", handlers)
            logging.getLogger("mqcluster.cluster").warning("a warning")
        assert capsys.readouterr().err == expected
