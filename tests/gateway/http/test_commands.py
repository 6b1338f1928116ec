"""`dev`, `join --http` and `dashboard`."""

import json
import re
import socket
from contextlib import ExitStack, suppress

from click.testing import CliRunner
from support import running

from mqcluster.cli.commands import dev as dev_module
from mqcluster.cli.main import main
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses, split_address


def test_dev_prints_a_link_beside_its_addresses_even_if_its_http_port_is_taken(visit):
    (address,) = free_addresses(1)
    host, port = split_address(address)
    with ExitStack() as stack:
        with suppress(OSError):  # then it is taken already
            stack.enter_context(socket.create_server((host, port + 80)))
        dev = stack.enter_context(running("dev", "--brokers", 1, "--port", port))
        assert dev.stdout.readline() == address + "\n"
        site = visit(next(match[0] for line in dev.stderr if (match := re.search(r"http://\S+", line))))
        assert site.request("/api/login", Authorization=f"Bearer {site.token}").json["broker"] == address
        other_port = str(split_address(free_addresses(1)[0])[1])
        refused = CliRunner().invoke(main, ["dev", "--brokers", "1", "--port", other_port, "--http-port", str(port)])
        assert (refused.exit_code, "--http-port" in refused.stderr) == (1, True)
        dev.terminate()
        assert dev.stdout.read() == ""


def test_dev_leaves_to_rocketmq_the_port_that_it_would_take_for_http(monkeypatch):
    started = []
    monkeypatch.setattr(dev_module, "_free_address", lambda port, option: f"127.0.0.1:{port}")
    monkeypatch.setattr(dev_module.trio, "run", lambda *arguments: started.append(arguments[3]))
    CliRunner().invoke(main, ["dev", "--brokers", "2", "--port", "9795", "--rocketmq", "127.0.0.1:9876"])
    assert [options[1] for options in started[0].values()] == ["127.0.0.1:9875", "127.0.0.1:0"]


def test_join_takes_http_from_a_file_and_dashboard_prints_its_link(visit, tmp_path):
    address, http = free_addresses(2)
    (tmp_path / "broker.toml").write_text(f'listen = "{address}"\nhttp = "{http}"\ndata-dir = "data"\n')
    with running("join", "--config", tmp_path / "broker.toml") as broker:
        site = visit(CliRunner().invoke(main, ["dashboard", "--servers", address]).stdout.strip())
        assert (site.url.netloc, site.request("/api/login", Authorization=f"Bearer {site.token}").status) == (http, 200)
        links = json.loads(CliRunner().invoke(main, ["dashboard", "--servers", address, "--json"]).stdout)["links"]
        assert list(links) == [address]
        broker.terminate()
        log = broker.stderr.read()
        assert (broker.wait(), f"http://{http}" in log, "login=" in log) == (0, True, False)


def test_without_http_nothing_of_it_is_imported_and_dashboard_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with LocalGroup(tmp_path, free_addresses(1)) as group:
        result = CliRunner().invoke(main, ["dashboard", "--servers", group.servers])
    assert (result.exit_code, "--http" in result.stderr) == (1, True)
    imports = group.log_file(group.servers).read_text()
    assert "mqcluster.cluster.broker" in imports
    assert not re.search("starlette|hypercorn|prometheus", imports)
