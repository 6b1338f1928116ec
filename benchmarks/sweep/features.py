"""The features, each as a program and as a command."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.sweep import programs

MANY = 20_000
SOME = 1000
FEW = 100
_PRODUCE = "produce {topic} --file {file}"
_CONSUME = "consume {topic} --count {count}"


class Feature(NamedTuple):
    """One feature to time: a program, and the command that does the same."""

    title: str
    program: Callable
    command: str = ""  # none, if the CLI does one item for each process
    count: int = MANY  # the usual size
    options: Callable = lambda topic, items: {}
    before: tuple = ()  # (program, options) pairs that set it up


def _putting(title, flags, options):
    return Feature(title, programs.put_with, flags and f"{_PRODUCE} {flags}", options=lambda *_: {"options": options})


def _everything(number, key, tag):
    return {"tag": tag, "keys": key and [key], "shard_key": key, "properties": {"n": str(number % 100)}}


def _scattered_key(number, key, tag):
    return {"dedup_key": f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}"}


_FILLED = ((programs.put_with, {"options": _everything}),)
_DEAD = (*_FILLED, (programs.fail, {}))


def _reading(title, program, command, options=lambda topic, items: {}):
    return Feature(title, program, command, options=options, before=_FILLED)


FEATURES = {
    "put": Feature("Pipelined bodies", programs.put, _PRODUCE),
    "text": Feature("Pipelined `str` bodies", programs.put_text),
    "compress": Feature("Compressed", programs.put, f"{_PRODUCE} --compress", options=lambda *_: {"compress": True}),
    "tag": _putting("With a tag", "--tag-field {tag_field}", lambda n, key, tag: {"tag": tag}),
    "key": _putting("With a key", "--key-field {key_field}", lambda n, key, tag: {"keys": key and [key]}),
    "shard": _putting("With a shard key", "--shard-key-field {key_field}", lambda n, key, tag: {"shard_key": key}),
    "property": _putting("With a property", "--property n=1", lambda n, key, tag: {"properties": {"n": "1"}}),
    "dedup": _putting("With a `dedup_key`", "--dedup-key k", lambda n, key, tag: {"dedup_key": f"k#{n}"}),
    "dedup-random": _putting("With a random `dedup_key`", "", _scattered_key),
    "lists": Feature(
        "`put_many` with tags, shard keys and `dedup_keys`",
        programs.put_lists,
        f"{_PRODUCE} --tag-field {{tag_field}} --shard-key-field {{key_field}} --dedup-key k",
    ),
    "level": _putting("With a delay level", "--delay-level 18", lambda n, key, tag: {"delay_level": 18}),
    "delay": _putting("With distinct delays", "", lambda n, key, tag: {"delay": 7200 + n % 997}),
    "traced": Feature("With a span for each", programs.put_traced, count=5 * SOME),
    "receipts": Feature("With each receipt", programs.put_for_receipts, f"{_PRODUCE} --json"),
    "batch": Feature("`send_batch` of 100", programs.send_batches),
    "send": Feature("One send at a time", programs.send, count=FEW),
    "commit": Feature("One transaction at a time", programs.commit, count=FEW),
    "cancel": Feature("One timer sent and cancelled at a time", programs.cancel, count=FEW),
    "schedule": Feature("One schedule added and removed at a time", programs.schedule, count=FEW),
    "request": Feature("One request at a time", programs.request, count=FEW),
    "read": _reading("Reading bodies", programs.read, _CONSUME),
    "fields": _reading("Reading every field", programs.read_fields, f"{_CONSUME} --format jsonl"),
    "tags": _reading(
        "Passing over by tag",
        programs.read_some,
        "consume {topic} --idle 1ms --tags {tag}",
        lambda topic, items: {"tags": items[0][2]},
    ),
    "where": _reading(
        "Passing over by SQL",
        programs.read_some,
        "consume {topic} --idle 1ms --where n<5",
        lambda *_: {"where": "n<5"},
    ),
    "group": _reading("A group's acks", programs.read, f"{_CONSUME} --group {{topic}}", lambda t, _: {"group": t}),
    "broadcast": _reading(
        "A broadcast member's",
        programs.read,
        f"{_CONSUME} --group {{topic}} --broadcast m",
        lambda topic, _: {"group": topic, "broadcast": "m"},
    ),
    "handle": _reading("16 handlers", programs.handle, "", lambda *_: {"concurrency": 16}),
    "ordered": _reading(
        "16 ordered handlers",
        programs.handle,
        f"{_CONSUME} --group {{topic}} --ordered",
        lambda *_: {"concurrency": 16, "ordered": True},
    ),
    "fail": Feature("Failing into dead letters", programs.fail, count=SOME, before=_FILLED),
    "dlq": Feature("Listing them", programs.list_dead_letters, "dlq list {topic} --json", SOME, before=_DEAD),
    "redrive": Feature("Redriving them", programs.redrive, "dlq redrive {topic}", SOME, before=_DEAD),
    "find": Feature("One look-up by key at a time", programs.find, count=FEW, before=_FILLED),
}
