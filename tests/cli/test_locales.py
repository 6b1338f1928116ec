"""Users' text and times, in locales and time zones other than UTF-8 and UTC."""

import json
from datetime import date

import pytest

# Without the second, Python uses UTF-8 in the C locale.
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0"}
PARIS = {"TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}


def test_exec_gets_utf_8_in_any_locale(mq, topic):
    record = {"body": "x", "tag": "payé", "keys": ["订单\0"], "shard_key": "a\0é", "properties": {"é": "订"}}
    mq.run("produce", topic, "--format", "jsonl", stdin=json.dumps(record).encode())
    variables = " ".join(f'"$MQCLUSTER_MESSAGE_{name}"' for name in ("TAG", "KEYS", "SHARD_KEY", "PROPERTIES"))
    for group in ([], ["--group", topic]):
        out, _ = mq.run("consume", topic, *group, "--count", 1, "--exec", f"printf '%s\\n' {variables} é", env=ASCII)
        assert out.decode().splitlines() == ["payé", '["订单\\u0000"]', "a\\x00é", '{"é": "订"}', "é"]


def test_options_are_read_as_utf_8_where_the_locale_has_only_ascii(mq, topic):
    options = ["--tag", "payé", "--key", "订单", "--key-field", "clé", "--shard-key", "é", "--property", "é=订"]
    mq.run("produce", topic, '{"clé": 1.10}', *options, "--dedup-key", "é", env=ASCII)
    (record,) = mq.records(topic)
    assert (record["tag"], record["keys"], record["shard_key"]) == ("payé", ["订单", "1.10"], "é")
    assert record["properties"] == {"é": "订"}
    for choice in (["--tags", "payé"], ["--where", "TAGS = 'payé'"]):
        assert mq.run("consume", topic, "--idle", 0, *choice, env=ASCII)[0].decode() == '{"clé": 1.10}\n'
    assert mq.json("message", "find", topic, "--key", "订单", env=ASCII)["id"] == record["id"]


def test_an_option_that_is_not_text_is_named(mq, topic):
    assert "'--tag': 'pay\\udce9' is not UTF-8" in mq.fail("produce", topic, "x", "--tag", "pay\udce9", status=2)


def test_a_character_that_stdout_lacks_is_shown_as_an_escape(mq, topic):
    mq.run("produce", topic, "x", "--tag", "é订")
    mq.run("consume", topic, "--group", topic, "--tags", "é订", "--count", 1)
    out, _ = mq.run("group", "show", topic, env={"PYTHONIOENCODING": "latin-1"})
    assert "é\\u8ba2" in out.decode("latin-1")


def last_sunday(month):
    days = [date(date.today().year + 1, month, day) for day in range(25, 32)]
    return next(day for day in days if day.isoweekday() == 7)


@pytest.mark.parametrize(("month", "change"), [(3, "skips"), (10, "repeats")])
def test_a_local_time_in_a_clock_change_needs_an_offset(mq, topic, month, change):
    time = f"{last_sunday(month)}T02:30"
    for command in (
        ["produce", topic, "x", "--at"],
        ["consume", topic, "--idle", 0, "--from"],
        ["message", "find", topic, "--key", "k", "--since"],
    ):
        assert f"a clock change {change}" in mq.fail(*command, time, status=2, env=PARIS)
    receipt = mq.json("produce", topic, "x", "--at", f"{time}+01:00", env=PARIS)
    assert receipt["due_at"] == f"{last_sunday(month)}T01:30:00.000Z"
