"""`verify` and `recover`."""

import json
import os
import shutil
from itertools import count

import pytest
import trio
from click.testing import CliRunner
from support import read_bodies

import mqcluster
from mqcluster.cli.main import main
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import load_identity

BODIES = [b"first-message", b"second-message", b"third-message"]
FIRST_SEGMENT = f"{0:016x}.log"


def invoke(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin)
    assert result.exit_code == status, result.output
    return result


class Stopped:
    """A group of one that has stored BODIES, each in an entry of its own, and a timer before them."""

    def __init__(self, path):
        self.path, (self.address,) = path, free_addresses(1)

        async def fill(client):
            self.timer = await client.send("timers", b"timer", delay=3600)
            for body in BODIES:
                await client.send("orders", body, queue=0)

        self.run(fill)

    def run(self, use):
        async def serve():
            async with mqcluster.embed(self.path, listen=self.address) as broker:
                return await use(broker.client)

        return trio.run(serve)

    def bodies(self):
        return self.run(lambda client: read_bodies(client, "orders"))

    def flip(self, name, where):
        with open(self.path / name, "r+b") as file:
            data = file.read(1 << 20)
            offset = where if isinstance(where, int) else data.index(where)
            os.pwrite(file.fileno(), bytes([data[offset] ^ 1]), offset)

    def snapshot(self):
        return {path.name: (path.stat().st_mtime_ns, path.stat().st_size) for path in self.path.iterdir()}

    def cut_bytes(self):
        return b"".join(path.read_bytes() for path in self.path.glob("cut-at-*/*"))


@pytest.fixture
def stopped(tmp_path):
    yield Stopped(tmp_path / "data")
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("command", [["verify"], ["recover", "--yes"]])
def test_a_directory_without_data_is_left_alone(tmp_path, command):
    assert "there is no directory" in invoke(*command, tmp_path / "missing", status=1).stderr
    assert "holds no broker's data" in invoke(*command, tmp_path, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_a_torn_write_is_not_damage_and_verify_changes_nothing(stopped):
    report = json.loads(invoke("verify", stopped.path, "--json").stdout)
    assert not report["damaged"]
    stopped.flip(FIRST_SEGMENT, report["sound_bytes"] + 3)
    before = stopped.snapshot()
    assert "torn write" in invoke("verify", stopped.path).stdout
    assert stopped.snapshot() == before


def test_one_damaged_identity_needs_no_recovery(stopped):
    stopped.flip("identity", 20)
    assert "Nothing is lost" in invoke("verify", stopped.path, status=1).stderr


@pytest.mark.parametrize(
    ("damage", "part", "kept"),
    [
        (lambda data: data.flip(FIRST_SEGMENT, BODIES[1]), "log", 1),
        (lambda data: os.truncate(data.path / FIRST_SEGMENT, offset_of(data, BODIES[2])), "log", 2),
        (lambda data: data.flip("state.db", b"mroster"), "state", 3),
        (lambda data: (data.path / "state.db").unlink(), "state", 3),
        (lambda data: (data.path / "identity").unlink(), "identity", 3),
    ],
    ids=["flipped log", "short log", "flipped state", "no state", "no identity"],
)
def test_a_damaged_group_of_one_is_recovered(stopped, damage, part, kept):
    damage(stopped)
    result = invoke("verify", stopped.path, "--json", status=1)
    assert [name for name, text in json.loads(result.stdout).items() if "DAMAGED" in str(text)] == [part]
    assert "mqcluster recover" in result.stderr
    invoke("recover", stopped.path, stdin="y\n")
    invoke("verify", stopped.path)
    assert (BODIES[2] in stopped.cut_bytes()) == (kept == 1)

    async def go_on(client):
        await client.cancel(stopped.timer.id)
        return await client.send("orders", b"new", queue=0)

    assert stopped.run(go_on).offset == kept
    assert stopped.bodies() == [*BODIES[:kept], b"new"]


def offset_of(stopped, body):
    with open(stopped.path / FIRST_SEGMENT, "rb") as file:
        return file.read(1 << 20).index(body)


def test_recover_says_what_it_loses_and_asks_first(stopped):
    stopped.flip(FIRST_SEGMENT, BODIES[1])
    before = stopped.snapshot() | {"lock": None}
    for answer in ("n\n", ""):
        err = invoke("recover", stopped.path, stdin=answer, status=1).stderr
        assert err.index("Kept:") < err.index("from the first damage on") < err.index("Recover?")
    assert stopped.snapshot() | {"lock": None} == before


def test_a_message_after_a_recovery_does_not_get_the_id_of_a_lost_one(stopped):
    old_id = load_identity(Disk(stopped.path)).group_id
    stopped.flip(FIRST_SEGMENT, BODIES[1])
    invoke("recover", stopped.path, "--yes")
    new_id = load_identity(Disk(stopped.path)).group_id
    log = b"".join(path.read_bytes() for path in stopped.path.glob("*.log")).rstrip(b"\0")
    kept, lost = log.index(BODIES[0]), len(log)
    assert format_id(new_id, kept) == format_id(old_id, kept)
    assert format_id(new_id, lost) != format_id(old_id, lost)


def test_recover_may_be_interrupted_at_any_sync(stopped, tmp_path, monkeypatch):
    stopped.flip(FIRST_SEGMENT, BODIES[1])
    os.truncate(stopped.path / FIRST_SEGMENT, 1 << 16)
    original = stopped.path.rename(tmp_path / "original")
    old_id = load_identity(Disk(original)).group_id
    monkeypatch.setattr("mqcluster.cluster.recovery.recover._ROWS_PER_CHECKPOINT", 1)
    for stop_at in count():
        shutil.copytree(original, stopped.path)
        syncs = count()

        def sync(fd, syncs=syncs, stop_at=stop_at):
            if next(syncs) == stop_at:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            patch.setattr(os, "fdatasync", sync)
            if CliRunner().invoke(main, ["recover", str(stopped.path), "--yes"]).exit_code == 0:
                break
            # Nothing is cut while the directory could still pass for the old member's.
            assert load_identity(Disk(stopped.path)).group_id != old_id
            invoke("recover", stopped.path, "--yes")
        assert BODIES[2] in stopped.cut_bytes()
        assert stopped.bodies() == BODIES[:1]
        shutil.rmtree(stopped.path)
    assert stop_at > 10
