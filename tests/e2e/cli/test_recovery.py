"""The slow tests that go with tests/cli/test_recovery.py."""

import shutil

from tests.cli.test_recovery import invoke


def test_a_sole_survivor_recovers_shuts_old_members_out_and_grows_back(shell):
    group = shell.group(3)
    survivor, returning, wiped = group.addresses
    shell.run("produce", "orders", "before")
    shell.until(lambda: shell.roles()[survivor] != "unreachable")
    shell.run("transfer", survivor)
    group.kill(survivor)
    assert "are running" in invoke("recover", group.data_dir(survivor), "--yes", status=1).stderr
    group.kill(returning, wiped)
    assert "Wipe their data" in invoke("recover", group.data_dir(survivor), "--yes").stderr

    shell.servers = survivor
    group.start(survivor)
    group.start(returning)
    shell.until(lambda: f"{survivor}: a broker of another group" in group.log_file(returning).read_text())
    shell.run("produce", "orders", "after")
    assert shell.roles() == {survivor: "leader"}

    group.kill(returning)
    for address in (returning, wiped):
        shutil.rmtree(group.data_dir(address))
        group.start(address)
    shell.until(lambda: sorted(shell.roles().values()) == ["follower", "follower", "leader"])
    shell.run("produce", "orders", "grown")
    group.kill(survivor)
    shell.servers = group.servers
    assert shell.bodies("orders") == [b"before", b"after", b"grown"]
