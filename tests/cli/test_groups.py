"""`consume --group`, and the commands for groups and dead letters."""

import json
import signal
import subprocess

import pytest
from support import PATIENCE_S


@pytest.fixture
def member(mq, topic):
    """The start of a command that reads a topic of one queue, in a group named after it."""
    mq.run("topic", "create", topic, "--queues", 1)
    return "consume", topic, "--group", topic


def lines(count, width=100):
    return b"".join(b"%0*d\n" % (width, n) for n in range(count))


def test_count_acknowledges_exactly_what_it_prints(mq, topic, member):
    mq.run("produce", topic, "a", "b", "c", "d", "e")
    assert mq.run(*member, "--count", 2)[0] == b"a\nb\n"
    assert mq.run(*member, "--count", 2, "--exec", "cat", "--concurrency", 4)[0] in (b"cd", b"dc")
    report = mq.json("group", "show", topic)
    assert (report["lag"], report["topics"][0]["queues"][0]["offset"]) == (1, 4)
    assert report["oldest_unread_age_ms"] > 0
    assert json.loads(mq.run(*member, "--idle", 0, "--format", "jsonl")[0])["body"] == "e"
    assert mq.run(*member, "--idle", 0, "--broadcast", "m", "--ordered")[0] == b"a\nb\nc\nd\ne\n"
    mq.run("group", "reset", topic, "--topic", topic, "--to", "earliest")
    rows = [line.split()[:7] for line in mq.run("group", "list")[0].decode().splitlines()]
    assert [topic, topic, "-", "0", "5", "0", "0"] in rows


def test_filters_with_and_without_a_group(mq, topic, member):
    records = [{"body": tag, "tag": tag, "properties": {"n": str(n)}} for n, tag in enumerate("abc")]
    mq.run("produce", topic, "--format", "jsonl", stdin="\n".join(map(json.dumps, records)).encode())
    assert mq.run("consume", topic, "--idle", 0, "--where", "n > 0")[0] == b"b\nc\n"
    assert mq.run(*member, "--count", 1, "--tags", "a || c")[0] == b"a\n"
    where = "TAGS = 'b' OR TAGS = '\x1b[2J\n'"
    refusal = mq.fail(*member, "--where", where)
    assert "a || c" in refusal
    assert "\x1b" not in refusal
    mq.run("group", "update", topic, "--topic", topic, "--where", where)
    assert r"TAGS = '\x1b[2J\n'" in mq.run("group", "show", topic)[0].decode()


@pytest.mark.parametrize(("stop", "width"), [(signal.SIGINT, 100), (signal.SIGTERM, 9000)])
def test_a_signal_with_a_full_pipe_acknowledges_exactly_the_lines_in_it(mq, topic, member, stop, width):
    data = lines(1_000_000 // width, width)
    mq.run("produce", topic, stdin=data)
    consumer = mq.start(*member, bufsize=0)
    first = consumer.stdout.read(1)
    consumer.send_signal(stop)
    if stop == signal.SIGINT:
        consumer.wait(PATIENCE_S)
    printed = first + mq.finish(consumer)[0]
    assert printed.endswith(b"\n")
    assert printed + mq.run(*member, "--idle", 0)[0] == data


def test_output_that_fails_acknowledges_nothing_and_blames_no_message(mq, topic, member):
    mq.run("produce", topic, "a", "b")
    mq.run("group", "update", topic, "--max-retries", 0)
    # Two crashes in a row would make a dead letter: the first puts a message on trial, and the second convicts it.
    for options in ((), (), ("--exec", "cat")):
        with subprocess.Popen(["true"], stdin=subprocess.PIPE) as gone:
            gone.wait()
            mq.run(*member, *options, stdout=gone.stdin)
    with open("/dev/full", "wb") as full:
        for _ in range(2):
            assert "cannot write to stdout" in mq.fail(*member, stdout=full)
    assert mq.run(*member, "--idle", 0)[0] == b"a\nb\n"


def test_sigterm_lets_running_commands_finish_and_ctrl_c_does_not(mq, topic, member, tmp_path):
    mq.run("produce", topic, "a", "b", "c", "d")
    gate = tmp_path / "gate"
    command = f'echo "$(cat)"; until [ -e "{gate}" ]; do sleep 0.02; done'
    consumer = mq.start(*member, "--exec", command, "--concurrency", 2, bufsize=0)
    assert {consumer.stdout.readline(), consumer.stdout.readline()} == {b"a\n", b"b\n"}
    consumer.send_signal(signal.SIGTERM)
    assert len(mq.json("group", "show", topic)["topics"][0]["members"]) == 1
    gate.touch()
    assert mq.finish(consumer)[0] == b""
    consumer = mq.start(*member, "--exec", "b=$(cat); echo $b; [ $b = c ] || sleep 600", bufsize=0)
    assert consumer.stdout.readline() == b"c\n"
    assert consumer.stdout.readline() == b"d\n"
    consumer.send_signal(signal.SIGINT)
    mq.finish(consumer)
    record = json.loads(mq.run(*member, "--idle", 0, "--format", "jsonl")[0])
    assert (record["body"], record["attempt"]) == ("d", 1)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (("--idle", "1h"), 0),
        (("--idle", "1h", "--exec", "cat; echo"), 0),
        (("--count", 1, "--exec", "cat; echo; kill -TERM $PPID; sleep 0.2"), 0),
        (("--count", 2), 1),
    ],
    ids=["idle", "exec", "count-met", "count-unmet"],
)
def test_a_clean_drain_succeeds_unless_the_count_is_unmet(mq, topic, member, options, status):
    mq.run("produce", topic, "a")
    consumer = mq.start(*member, *options, bufsize=0)
    assert consumer.stdout.readline() == b"a\n"
    if options[:2] != ("--count", 1):  # that command sends the signal, so that it comes before the end
        consumer.send_signal(signal.SIGTERM)
    mq.finish(consumer, status)
    assert mq.json("group", "show", topic)["lag"] == 0


def test_a_failing_command_is_retried_and_then_a_dead_letter(mq, topic, member):
    mq.run("produce", topic, "a", "b")
    mq.run("group", "update", topic, "--max-retries", 1, "--retry-delays", "10ms")
    command = r"seq 1000 >&2; printf 'no\033[2J\n%s' $MQCLUSTER_MESSAGE_ATTEMPT >&2; exit 3"
    assert "\n500\n" in mq.run(*member, "--count", 4, "--exec", command)[1]
    a, b = sorted(map(json.loads, mq.run("dlq", "list", topic, "--json")[0].splitlines()), key=lambda r: r["body"])
    assert (a["body"], a["attempt"], a["died_at"][-1]) == ("a", 2, "Z")
    assert a["error"].startswith("the command exited with status 3: ")
    assert a["error"].endswith("1000\nno\x1b[2J\n2")
    _, *rows = mq.run("dlq", "list", topic)[0].decode().splitlines()
    assert [row.endswith(r"no\x1b[2J\n2") for row in rows] == [True, True]
    assert "Redrove 1 dead letter" in mq.run("dlq", "redrive", topic, "--id", b["id"])[1]
    assert mq.run(*member, "--count", 1)[0] == b"b\n"
    assert "--yes" in mq.fail("dlq", "purge", topic)
    assert "Deleted 1 dead letter" in mq.run("dlq", "purge", topic, "--yes")[1]


def test_a_child_that_outlives_its_command_does_not_hold_up_the_next(mq, topic, member):
    mq.run("produce", topic, "a", "b")
    command = "cat; (while kill -0 $PPID; do sleep 0.05; done) >/dev/null &"
    assert mq.run(*member, "--count", 2, "--exec", command)[0] == b"ab"


def test_a_group_prefers_the_earlier_of_several_topics(mq, topic):
    mq.run("produce", f"{topic}.bulk", "bulk")
    mq.run("produce", topic, "urgent")
    assert mq.run("consume", topic, f"{topic}.bulk", "--group", topic, "--count", 2)[0] == b"urgent\nbulk\n"
    assert "Give --group" in mq.fail("consume", topic, f"{topic}.bulk", status=2)


def test_a_busy_member_holds_one_message_and_the_group_shows_which(mq, topic, member):
    mq.run("produce", topic, "a", "b")
    busy = mq.start(*member, "--lease", "1h", "--exec", 'echo "$MQCLUSTER_MESSAGE_ID"; sleep 60')
    message_id = busy.stdout.readline().strip()
    assert mq.run(*member, "--idle", 0)[0] == b"b\n"
    assert message_id in mq.run("group", "show", topic)[0]
    busy.send_signal(signal.SIGINT)
    busy.wait(PATIENCE_S)


def test_a_live_member_gets_what_is_new_and_is_gone_with_its_process(mq, topic, member):
    mq.run("produce", topic, "old")
    mq.run(*member, "--count", 0)
    live = mq.start(*member, "--live")
    mq.until(lambda: len(mq.json("group", "show", topic)["topics"]) == 2)
    mq.run("produce", topic, "new")
    assert live.stdout.readline() == b"new\n"
    live.kill()
    mq.until(lambda: len(mq.json("group", "show", topic)["topics"]) == 1)


def test_removing_a_broadcast_member_asks_first(mq, topic, member):
    mq.run(*member, "--broadcast", "cache-1", "--count", 0)
    removal = ("group", "remove-member", topic, "cache-1")
    assert "nothing was changed" in mq.fail(*removal, stdin=b"n\n")
    mq.run(*removal, "--yes")
    assert "has no broadcast member 'cache-1'" in mq.fail(*removal)


def test_deleting_asks_first(mq, topic, member):
    mq.run(*member, "--count", 0)
    for kind, refusal in (("group", {"stdin": b"n\n"}), ("topic", {})):
        assert "nothing was changed" in mq.fail(kind, "delete", topic, **refusal)
        mq.run(kind, "delete", topic, stdin=b"y\n")
        assert topic in mq.fail(kind, "show", topic)
