"""The per-user secret file."""

import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mqcluster.protocol.auth.private_files import read_toml
from mqcluster.protocol.auth.secret import load_secret, secret_path
from mqcluster.protocol.errors import AccessDenied


@pytest.fixture(autouse=True)
def empty_config(private_secret, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "my config"))


def test_users_that_start_together_share_one_private_secret():
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(lambda _: load_secret(), range(8)))
    path = secret_path()
    assert len(secret) == 64
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("saved", [b"%s", b"%s\r\n", b"\xef\xbb\xbf%s\r\n\r\n", b"\n %s \n"])
def test_the_way_an_editor_saves_the_secret_does_not_matter(saved):
    secret = load_secret()
    secret_path().write_bytes(saved % secret)
    assert load_secret() == secret


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_secret_that_others_can_use_is_refused_with_the_command_that_mends_it(mode):
    load_secret()
    secret_path().chmod(mode)
    with pytest.raises(AccessDenied, match="other accounts") as refusal:
        load_secret()
    assert shlex.split(str(refusal.value).partition("Run: ")[2]) == ["chmod", "600", str(secret_path())]


WIDE = [("\ufeff" + "订单" * 20).encode(f"utf-{form}") for form in ("16-le", "16-be", "32-le", "32-be")]


@pytest.mark.parametrize("saved", [b"", b"short\n", "é".encode("utf-16"), *WIDE])
def test_an_unusable_secret_is_refused_and_left_alone(saved):
    load_secret()
    secret_path().write_bytes(saved)
    with pytest.raises(AccessDenied, match=r"too short. Delete the file|not UTF-8. Save it as that"):
        load_secret()
    assert secret_path().read_bytes() == saved


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "my config").touch()
    with pytest.raises(AccessDenied, match="Set XDG_CONFIG_HOME"):
        load_secret()


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 5000], ids=["long", "deep"])
def test_a_file_that_the_parser_gives_up_on_is_refused_like_any_bad_edit(value, tmp_path):
    path = tmp_path / "users.toml"
    path.touch(0o600)
    path.write_text(f"secrets = {value}")
    with pytest.raises(AccessDenied, match="Correct it"):
        read_toml(path)


# Each runs in a mount namespace of its own, where `volume` is a file system with a `secret` in it.
READ_ONLY = "mount -o remount,ro volume"
AS_KUBERNETES = "mkdir volume/..1 && mv volume/secret volume/..1 && ln -s ..1/secret volume/secret"
ONE_FILE = "touch secret && mount --bind volume/secret secret && mount -o remount,bind,ro secret"
IN_A_FOLDER = "mkdir volume/etc && mv volume/secret volume/etc"


@pytest.mark.parametrize(
    ("mode", "steps", "path", "is_accepted"),
    [
        ("644", f"{AS_KUBERNETES} && {READ_ONLY}", "volume/secret", True),
        ("440", READ_ONLY, "volume/secret", True),
        ("444", ONE_FILE, "secret", True),
        ("644", "true", "volume/secret", False),
        ("666", READ_ONLY, "volume/secret", False),
        ("644", f"{IN_A_FOLDER} && {READ_ONLY}", "volume/etc/secret", False),
    ],
)
def test_a_secret_that_is_mounted_read_only_may_be_readable_by_all(mode, steps, path, is_accepted, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    read = f"from mqcluster.protocol.auth.private_files import *; print(read_text(Path({path!r})), end='')"
    script = f"""
        mkdir volume && mount -t tmpfs none volume && echo text > volume/secret && chmod {mode} volume/secret
        {steps}
        {shlex.join([sys.executable, "-c", read])}
    """
    done = subprocess.run([*unshare, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "text\n" if is_accepted else "mount the file or its folder read-only" in done.stderr
