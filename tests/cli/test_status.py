"""`status`, when groups go missing, and `status --watch`."""

import os
import pty

import pytest

from mqcluster.cli.commands.status import _problems
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.reports import GroupStatus, MemberStatus

WATCH = ("status", "--watch", "--interval", "100ms")


def test_a_pipe_gets_plain_reports_from_before_anything_answers_until_it_closes(shell):
    (shell.servers,) = free_addresses(1)
    watch = shell.start(*WATCH, "--timeout", "100ms")
    for _ in range(2):
        time, problem, gap = (watch.stdout.readline().decode() for _ in range(3))
        assert time[0].isdigit() and problem.startswith(f"No answer: cannot reach {shell.servers}") and gap == "\n"
    watch.stdout.close()
    assert watch.wait() == 0 and watch.stderr.read() == b""


@pytest.mark.parametrize(("height", "fits"), [(1000, True), (4, False)])
def test_a_terminal_is_redrawn(mq, height, fits):
    """How long the report is depends on the topics that other tests have left."""
    mq.leader()
    screen, terminal = pty.openpty()
    watch = mq.start(*WATCH, stdout=terminal, env={"LINES": str(height), "COLUMNS": "100"})
    os.close(terminal)
    with open(screen, "rb", buffering=0) as output:
        shown = b""
        while len(frames := shown.split(b"\x1b[H\x1b[J")) < 3 or b"led by" not in frames[-2]:
            shown += output.read(4096)
        watch.terminate()
        mq.finish(watch)
    rows = frames[-2].splitlines()
    assert len(rows) < height and rows[-1].endswith(b" more lines)") != fits
    assert any(b" leader " in row for row in rows) == fits


@pytest.mark.parametrize(("options", "words"), [("--interval 1s", "--watch"), ("--watch --interval 0", "100ms")])
def test_a_bad_interval_is_refused(mq, options, words):
    assert words in mq.fail("status", *options.split(), status=2)


def test_a_watch_that_is_not_let_in_fails(mq, tmp_path):
    mq.leader()
    assert "secret" in mq.fail("status", "--watch", env={"XDG_CONFIG_HOME": str(tmp_path / "stranger")})


def test_check_passes_a_healthy_group_and_is_not_for_a_watch(mq):
    assert mq.json("status", "--check")["groups"][0]["leader"] == mq.servers
    assert "Give one" in mq.fail("status", "--check", "--watch", status=2)


def test_check_fails_and_says_why(shell):
    shell.group(1, ["--min-free", "1000TB"])
    shell.until(lambda: shell.leader() and shell.json("status")["groups"][0]["members"][0]["disk_full"])
    assert f"the disk of {shell.servers} is full" in shell.fail("status", "--check")


@pytest.mark.parametrize(
    ("leader", "member", "missing", "problem"),
    [
        (None, MemberStatus("a:1", "follower"), [], "group g has no leader"),
        ("b:1", MemberStatus("a:1", "unreachable"), [], "a:1 is unreachable"),
        ("b:1", MemberStatus("a:1", "learner"), [], "a:1 does not vote yet"),
        ("b:1", MemberStatus("a:1", "follower", disk_full=True), [], "the disk of a:1 is full"),
        ("b:1", MemberStatus("a:1", "follower", state_differs=True), [], "the state of a:1 differs"),
        ("b:1", MemberStatus("a:1", "follower", lag=9), ["h"], "group h is missing"),
    ],
)
def test_check_names_each_kind_of_trouble(leader, member, missing, problem):
    assert list(_problems([GroupStatus("g", "id", 1, leader, 0, (member,))], missing)) == [problem]
