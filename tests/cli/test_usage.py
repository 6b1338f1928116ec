import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from mqcluster.cli.main import main
from mqcluster.cli.options import SIZE
from mqcluster.protocol.net.address import free_addresses


def all_commands(command=main, path=()):
    yield path
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from all_commands(command.get_command(None, name), (*path, name))


def test_help_imports_neither_trio_nor_the_broker():
    command = [sys.executable, "-X", "importtime", "-m", "mqcluster", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "produce" in result.stdout
    assert "mqcluster.cli.main" in result.stderr
    assert "trio" not in result.stderr
    assert "mqcluster.cluster" not in result.stderr


@pytest.mark.parametrize("path", list(all_commands())[1:], ids=" ".join)
def test_every_command_has_help_with_examples(path):
    result = CliRunner().invoke(main, [*path, "--help"])
    assert result.exit_code == 0
    assert f"mqcluster {' '.join(path)}" in result.stdout.partition("Examples:")[2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("produce t x --delay -5s", ["--delay", "negative"]),
        ("produce t x --delay soon", ["--delay", "not a duration"]),
        ("produce t x --delay 4000d", ["--delay", "10 years"]),
        ("produce t x --delay-level -1", ["--delay-level", "0 or more"]),
        ("produce t x --delay-level two", ["--delay-level", "whole number"]),
        ("produce t x --at tomorrow", ["--at", "not a time"]),
        ("produce t x --at 9000-01-01", ["--at", "10 years"]),
        ("produce t x --delay 1s --delay-level 2", ["--delay and --delay-level"]),
        ("produce t x --delay-level 0 --at 2020-01-01", ["--delay-level and --at"]),
        ("produce t x --property colour", ["--property", "NAME=VALUE"]),
        ("produce t x --dedup-key=", ["dedup_key is empty"]),
        ("produce t x --file -", ["BODY and --file"]),
        ("produce t --file no-such-file", ["--file", "does not exist"]),
        ("produce a/b x", ["not a valid topic name"]),
        ("consume t --from start", ["--from", "earliest or latest"]),
        ("consume t --exec cat --format jsonl", ["--exec and --format"]),
        ("consume t --group g --exec=", ["--exec is empty"]),
        ("consume t --tags a --where b=1", ["--tags and --where"]),
        ("consume t --broadcast m", ["--broadcast", "--group"]),
        ("consume t --group g --concurrency 2", ["--concurrency", "--exec"]),
        ("consume t --group a/b", ["--group", "not a valid group name"]),
        ("topic create t -w 0", ["--write-queues", "range"]),
        ("group update g --tags a", ["--topic"]),
        ("group update g --retry-delays soon", ["--retry-delays", "not a duration"]),
        ("group reset g --topic t --to start", ["--to", "earliest or latest"]),
        ("schedule set-levels -1s", ["negative"]),
        ("schedule set-levels 1s,never", ["not a duration"]),
        ("schedule set-levels 4000d", ["10 years"]),
        ("schedule set-levels 0", ["above zero"]),
        ("status --servers nowhere", ["--servers", "HOST:PORT"]),
        ("join --min-free lots", ["--min-free", "512MiB"]),
        ("no-such-command", ["No such command"]),
    ],
)
def test_wrong_usage_is_refused_by_name(arguments, words):
    result = CliRunner().invoke(main, arguments.split(), env={"MQCLUSTER_SERVERS": free_addresses(1)[0]})
    assert result.exit_code == 2
    assert result.stdout == ""
    assert all(word in result.stderr for word in words), result.stderr


def test_sizes():
    assert [SIZE(text) for text in ("0", "7B", "2k", "512MiB", "1.5 GB")] == [0, 7, 2048, 512 << 20, 3 << 29]


def test_an_unreachable_broker_is_named():
    (address,) = free_addresses(1)
    result = CliRunner().invoke(main, ["produce", "t", "x", "--servers", address, "--timeout", "100ms"])
    assert result.exit_code == 1
    assert f"cannot reach {address}" in result.stderr
    assert "Nothing was stored." in result.stderr


def test_a_bug_is_one_line(monkeypatch):
    monkeypatch.setattr("mqcluster.cli.commands.verify.hold_unchanged", lambda path: 1 / 0)
    result = CliRunner().invoke(main, ["verify", "."], env={"MQCLUSTER_TRACEBACK": None})
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: a bug in mqcluster: ZeroDivisionError")
