"""The `access` and `user` commands, and the files that they write."""

import json
import subprocess
import sys

import pytest
import trio

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import User
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import AccessDenied


def test_every_file_is_private_and_no_secret_is_printed(operator):
    commands = ["user add u --produce t", "user rotate u", "access rotate authority", "access rotate peer-secret"]
    output = "".join(map(operator.run, [*commands, "user list", "user list --json", "access show"]))
    assert [path for path in (operator.path, *operator.path.rglob("*")) if path.stat().st_mode & 0o077] == []
    access = Access(operator.server)
    for secret in access.user("u").secrets + access.credentials.current().secrets:
        assert secret.decode() not in output
    authority_key = (operator.path / "authority.pem").read_text().splitlines()[-3]
    assert not any(authority_key in path.read_text() for path in operator.path.glob("*/*"))


@pytest.mark.parametrize("name", ["server/users.toml", "server/certificate.pem", "server/peer-secrets"])
def test_a_secret_that_others_can_read_is_refused(operator, name):
    (operator.path / name).chmod(0o644)
    with pytest.raises(AccessDenied, match="chmod 600"):
        Access(operator.server)


def test_files_as_windows_saves_them_mean_the_same(operator):
    def read():
        access, login = Access(operator.server), load_credentials(operator.file_of("admin")).current()
        return access.user("admin"), access.credentials.current().secrets, login.claim, login.secrets

    before = read()
    for path in operator.path.glob("*/*"):
        text = path.read_text().replace("secret", "Secret").replace("admin =", "ADMIN =")
        path.write_text(f"{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert read() == before


def test_an_emptied_file_removes_nobody_but_the_last_user_can_be_removed(operator):
    access, path = Access(operator.server), operator.server / "users.toml"
    text = path.read_text()
    path.write_text("")
    assert access.user("admin") is not None
    path.write_text(text)
    operator.run("user remove admin --yes")
    assert access.user("admin") is None


def test_rights_are_granted_listed_and_revoked(operator):
    operator.run("user add u --produce 'a.*' --produce b")
    operator.run("user grant u --consume c --produce b --produce a.1")
    assert "still lets u produce a.1" in operator.run("user revoke u --produce b --produce a.1")
    assert json.loads(operator.run("user list --json"))["users"][1] == {
        "name": "u",
        "produce": ["a.*"],
        "consume": ["c"],
        "admin": [],
        "rotating": False,
        "quota": dict.fromkeys(("send_rate", "read_rate", "connections", "topics", "groups")),
    }


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("access init --hosts a", 1, "not empty"),
        ("access init --hosts 0.0.0.0", 2, "not a host"),
        ("access init --hosts 10.0.0", 2, "not a host"),
        ("access retire authority", 1, "no old authority"),
        ("user add Admin --produce t", 1, "already exists"),
        ("user add ../u --produce t", 2, "not a valid user name"),
        ("user add u", 2, "no right was given"),
        ("user add u --produce 'a,b'", 2, "not a pattern"),
        ("user grant u --produce t", 1, "no user 'u'"),
        ("user revoke admin --admin t", 1, "no admin pattern 't'"),
        ("user retire admin", 1, "no old secret"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(operator, command, status, complaint):
    def files():
        return {path: path.read_bytes() for path in operator.path.rglob("*") if path.is_file()}

    before = files()
    assert complaint in operator.run(command, status)
    assert files() == before


def test_a_pattern_matches_whole_names_and_only_its_star_is_special():
    user = User("u", produce=("a.b", "x|y", "*.log"), consume=("c*",), admin=("d",))
    topics = ["a.b", "aXb", "a.bc", "a.b\n", "x", "x|y", "q.log", "c", "cc", "d", "*"]
    assert [topic for topic in topics if user.may(Right.PRODUCE, topic)] == ["a.b", "x|y", "q.log", "d"]
    assert [topic for topic in topics if user.may(Right.CONSUME, topic)] == ["c", "cc", "d"]
    assert [topic for topic in topics if user.may(Right.ADMIN, topic)] == ["d"]


async def test_a_client_command_takes_credentials(broker, operator):
    command = [sys.executable, "-m", "mqcluster", "produce", "t", "x", "--servers", broker.address, "--credentials"]
    await trio.run_process([*command, operator.add("u", "--produce t")])
    denied = await trio.run_process([*command, operator.add("v", "--consume t")], capture_stderr=True, check=False)
    assert denied.returncode == 1 and b"user 'v' lacks the produce right" in denied.stderr
    assert (await broker.client.admin.topic("t")).messages == 1


def test_clients_and_the_user_command_do_not_import_cryptography():
    modules = "mqcluster.cli.commands.produce, mqcluster.cli.commands.user"
    code = f"import sys, {modules}; sys.exit('cryptography' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_broker_does_not_import_cryptography_but_still_can():
    code = "import sys; from mqcluster.cli.main import main; main.get_command(None, 'join')"
    code += "; assert 'pysyncobj' in sys.modules and 'cryptography' not in sys.modules; import cryptography"
    subprocess.run([sys.executable, "-c", code], check=True)
