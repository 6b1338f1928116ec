"""`produce`, `consume`, and the commands for topics and delays."""

import gzip
import json
import os
import pty
import select
import signal

from support import PATIENCE_S

from mqcluster.protocol.limits import MAX_KEY_BYTES


def test_lines_come_back_byte_for_byte(mq, topic, tmp_path):
    path = tmp_path / "lines.gz"
    path.write_bytes(gzip.compress(b"\xef\xbb\xbfone\r\n\r\n two \n\xff\x1b[2J\nlast"))
    assert mq.run("produce", topic, "--file", path) == (b"", f"Stored 4 messages in {topic}.\n")
    assert mq.bodies(topic) == [b"one", b" two ", b"\xff\x1b[2J", b"last"]
    assert mq.run("consume", topic, "--count", 2) == (b"one\n two \n", "")


def test_produce_takes_back_what_consume_prints(mq, topic):
    bodies = ['é\n"\u2028\x9b', os.fsdecode(b"\xff"), ""]
    options = ["--tag", "paid", "--key", "a", "--key", "b", "--shard-key", "s", "--property", "p=x=y"]
    receipts = [json.loads(line) for line in mq.run("produce", topic, *bodies, *options, "--json")[0].splitlines()]
    printed, _ = mq.run("consume", topic, "--count", 3, "--format", "jsonl")
    mq.run("produce", f"{topic}-copy", "--format", "jsonl", stdin=printed)
    records = [json.loads(line) for line in printed.decode().splitlines()]
    for receipt, record in zip(receipts, records, strict=True):
        assert all(receipt[name] == record[name] for name in ("id", "topic", "queue", "offset", "due_at"))
        assert (record["attempt"], record["broker_group"], record["stored_at"][-1]) == (1, "default", "Z")
    for copy in (records, mq.records(f"{topic}-copy")):
        assert [(r.get("body"), r.get("body_base64")) for r in copy] == [(bodies[0], None), (None, "/w=="), ("", None)]
        for r in copy:
            assert (r["tag"], r["keys"], r["shard_key"], r["properties"]) == ("paid", ["a", "b"], "s", {"p": "x=y"})


def test_a_malformed_line_stops_after_those_before_it_are_stored(mq, topic):
    good = [b'{"n": %d, "padding": "%s"}' % (n, b"x" * 100) for n in range(5000)]
    data = b"\n" + b"\n".join([*good, b"{oops", b'{"n": 1}'])
    out, err = mq.run("produce", topic, "--tag-field", "n", "--json", stdin=data, status=1)
    assert "line 5002: it is not JSON" in err
    assert "Lines 1 to 5001 were stored. Nothing from line 5002 on was stored." in err
    records = mq.records(topic)
    assert sorted(record["body"].encode() for record in records) == sorted(good)
    tags = {record["id"]: int(record["tag"]) for record in records}
    assert [tags[json.loads(line)["id"]] for line in out.splitlines()] == list(range(5000))


def test_input_that_would_be_garbled_stores_nothing(mq, topic):
    for data, cause in [("订单\n".encode("utf-16"), "UTF-16"), (b"a\rb\r", "carriage returns but no newline")]:
        err = mq.fail("produce", topic, stdin=data)
        assert cause in err
        assert "Nothing was stored" in err


def test_a_field_that_no_line_has_gets_a_warning(mq, topic):
    _, err = mq.run("produce", topic, "--shard-key-field", "custmer", stdin=b'{"customer": 1}')
    assert "no line had a value in the field 'custmer'" in err


def test_an_endless_line_is_refused(mq, topic):
    assert "line 1: it is over the limit of 4 MiB" in mq.fail("produce", topic, "--file", "/dev/zero")


def test_a_dedup_key_makes_a_rerun_safe_and_keeps_every_line(mq, topic):
    mq.run("produce", topic, "--dedup-key", "import", stdin=b"a\na\n")
    _, err = mq.run("produce", topic, "--dedup-key", "import", stdin=b"a\n\na\nb\n")
    assert f"Stored 1 message in {topic}, and skipped 2" in err
    assert mq.bodies(topic) == [b"a", b"a", b"b"]


def test_a_dedup_key_drops_no_line_of_different_input(mq, topic):
    for _ in range(2):
        for text in (b"a\nb\n", b"a\nc\nb\n", b"x\nb\n"):
            mq.run("produce", topic, "--dedup-key", "import", stdin=text)
    assert sorted(mq.bodies(topic)) == [b"a", b"b", b"b", b"b", b"c", b"x"]


def test_a_dedup_key_tells_attributes_and_keys_apart_and_may_be_as_long_as_any(mq, topic):
    long_key = "k" * MAX_KEY_BYTES
    for key, tag in ((long_key, "paid"), (long_key, "refunded"), (long_key, "paid"), ("other", "paid")):
        mq.run("produce", topic, "a", "b", "--dedup-key", key, "--tag", tag)
    assert sorted(record["tag"] for record in mq.records(topic)) == ["paid"] * 4 + ["refunded"] * 2


def test_a_slow_pipe_is_passed_on_at_once_and_ctrl_c_ends_both_sides(mq, topic):
    consumer = mq.start("consume", topic)
    assert b"There is no topic" in consumer.stderr.readline()
    producer = mq.start("produce", topic, "--json", bufsize=0)
    for line in (b"one\n", b"two\n"):
        producer.stdin.write(line)
        assert consumer.stdout.readline() == line
        assert "id" in json.loads(producer.stdout.readline())
    for process in (producer, consumer):
        process.send_signal(signal.SIGINT)
        process.wait(PATIENCE_S)
    assert "interrupted.\nLines 1 to 2 were stored." in mq.finish(producer, 1)[1]
    mq.finish(consumer)


def test_a_closed_pipe_ends_quietly_and_a_full_one_does_not_block_ctrl_c(mq, topic):
    mq.run("produce", topic, stdin=b"x" * 1_000_000)
    closed, stalled = mq.start("consume", topic), mq.start("consume", topic)
    closed.stdout.close()
    assert (closed.wait(PATIENCE_S), closed.stderr.read()) == (0, b"")
    assert stalled.stdout.read(1) == b"x"
    stalled.send_signal(signal.SIGINT)
    assert stalled.wait(PATIENCE_S) == 0


def test_bodies_cannot_act_on_a_terminal(mq, topic):
    mq.run("produce", topic, stdin="é\x1b[2J\x9b\r!".encode() + b"\xff\n")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        mq.run("consume", topic, "--count", 1, stdout=stdout)
        assert select.select([shown], [], [], PATIENCE_S)[0]
        assert shown.read(100).decode().strip() == r"é\x1b[2J\x9b\r!\xff"


def test_exec_gets_the_message_as_data_and_a_failure_stops_it(mq, topic):
    mq.run("produce", topic, "one", "bad", "never", "--tag", "$(echo run)", "--key", "k", "--shard-key", "s")
    command = (
        'b=$(cat); echo "$b $MQCLUSTER_MESSAGE_OFFSET $MQCLUSTER_MESSAGE_TAG $MQCLUSTER_MESSAGE_KEYS"; [ $b = one ]'
    )
    out, err = mq.run("consume", topic, "--exec", command, status=1)
    assert out == b'one 0 $(echo run) ["k"]\nbad 1 $(echo run) ["k"]\n'
    assert "exited with status 1" in err
    assert "offset 1" in err


def test_ctrl_c_ends_a_command_that_ignores_it(mq, topic):
    mq.run("produce", topic, "x")
    consumer = mq.start("consume", topic, "--count", 1, "--exec", "trap '' INT TERM; echo started; sleep 600; true")
    assert consumer.stdout.readline() == b"started\n"
    consumer.send_signal(signal.SIGINT)
    assert "interrupted" in mq.finish(consumer, 1)[1]  # which waits until `sleep` too has let go of the pipe


def test_topics(mq, topic):
    mq.run("topic", "create", topic, "--queues", 2)
    assert "already exists with 2 queues" in mq.fail("topic", "create", topic, "--queues", 3)
    assert mq.json("topic", "show", topic)["end_offsets"] == [0, 0]
    rows = [line.split() for line in mq.run("topic", "list")[0].decode().splitlines()]
    assert [topic, "default", "2", "2", "0"] in [row[:5] for row in rows]


def test_delays(mq, topic):
    mq.run("schedule", "set-levels", "50ms 2d")
    timer = mq.json("produce", topic, "cancelled", "--delay-level", 2)
    assert timer["offset"] is None
    level = mq.json("schedule", "status")["levels"][2]
    assert (level["delay"], level["waiting"], level["next_due"]) == ("2d", 1, timer["due_at"])
    mq.run("message", "cancel", timer["id"])
    assert ["2", "2d", "0", "0", "-"] in map(str.split, mq.run("schedule", "status")[0].decode().splitlines())
    mq.run("produce", topic, "past", "--at", "2020-01-01T00:00+01:00")
    released = mq.json("produce", topic, "soon", "--delay", "100ms")
    assert mq.run("consume", topic, "--count", 2)[0] == b"past\nsoon\n"
    assert mq.run("consume", topic, "--count", 1, "--from", released["due_at"])[0] == b"soon\n"
    mq.fail("message", "cancel", released["id"])


def test_resizing_a_topic_asks_before_it_moves_shard_keys(mq, topic):
    assert "the cluster has 'default'" in mq.fail("topic", "create", topic, "--broker-group", "other")
    created = mq.json("topic", "create", topic, "-w", 2, "-r", 3, "--broker-group", "default")
    assert (created["write_queues"], created["read_queues"]) == (2, 3)
    assert "moves shard keys" in mq.fail("topic", "update", topic, "-w", 1)
    assert mq.json("topic", "update", topic, "-r", 2)["queues"] == 2
    assert mq.json("topic", "update", topic, "-w", 1, "--yes")["write_queues"] == 1
    assert topic in [route["topic"] for route in mq.json("routes")["routes"]]
    assert "clients" in mq.json("clients")


def test_compressed_lines_come_back(mq, topic):
    lines = [b"order %d is paid" % number for number in range(500)]
    mq.run("produce", topic, "--compress", "--shard-key", "k", stdin=b"\n".join(lines))
    assert mq.bodies(topic) == lines
