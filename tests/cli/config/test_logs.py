import json
import logging
import re

import trio

import mqcluster
from mqcluster.cli.io.logs import start_logging
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.cli.runtime.supervision import supervise
from mqcluster.protocol.net.address import free_addresses

FORGED = "a\n2030-01-01T00:00:00.000Z INFO b\x1b[2J"


def log_a_failure():
    logging.getLogger("mqcluster.x").info("left out")
    logging.getLogger("mqcluster.x").warning("topic %s", FORGED, exc_info=ValueError(FORGED))


def test_text_in_a_record_cannot_pass_for_another_record(root_logger, capsys):
    start_logging("warning", "text")
    log_a_failure()
    first, *rest = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}Z WARNING topic a\\n2030.* b\\x1b\[2J", first)
    assert rest and all(line.startswith("    ") and "\x1b" not in line for line in rest)


def test_json_is_one_object_a_line(root_logger, capsys):
    start_logging("warning", "json")
    log_a_failure()
    (record,) = map(json.loads, capsys.readouterr().err.splitlines())
    assert (record["level"], record["logger"], record["message"]) == ("warning", "mqcluster.x", f"topic {FORGED}")
    assert record["exception"] == f"ValueError: {FORGED}"


async def test_a_real_broker_runs_and_logs_as_its_file_says(tmp_path):
    (tmp_path / "a.toml").write_text("log-format = 'json'\nbroker-group = 'east'")
    group = LocalGroup(tmp_path, free_addresses(1), ["--config", str(tmp_path / "a.toml")])
    async with supervise(group), mqcluster.connect(group.servers) as client:
        assert (await client.admin.status())[0].name == "east"
    lines = (await trio.Path(group.log_file(group.servers)).read_text()).splitlines()
    assert any(record["message"].startswith("listening on") for record in [json.loads(line) for line in lines])


async def test_a_local_group_ignores_the_file_of_a_real_broker(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("broker-group = 'production'")
    monkeypatch.setenv("MQCLUSTER_CONFIG", str(tmp_path / "a.toml"))
    group = LocalGroup(tmp_path, free_addresses(1))
    async with supervise(group), mqcluster.connect(group.servers) as client:
        assert (await client.admin.status())[0].name == "default"
