"""The options, on real processes."""

import json
import socket

import pytest
from support import PATIENCE_S, running

from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.protocol.net.address import free_addresses, split_address
from tests.gateway.rocketmq.remoting import json_frame


def ask(sock, code):
    sock.sendall(json_frame(code, 1, {}))
    data = sock.recv(int.from_bytes(sock.recv(4, socket.MSG_WAITALL)), socket.MSG_WAITALL)
    return data[4 + int.from_bytes(data[1:4]) :]


def test_dev_gives_its_broker_a_gateway():
    address, gateway = free_addresses(2)
    options = ["--brokers", 1, "--port", split_address(address)[1], "--rocketmq", gateway, "--rocketmq-anonymous"]
    with running("dev", *options) as dev:
        assert any(line.strip().endswith(gateway) for line in dev.stderr)
        with socket.create_connection(split_address(gateway), PATIENCE_S) as sock:
            assert json.loads(ask(sock, RequestCode.GET_BROKER_CLUSTER_INFO))["brokerAddrTable"]["default"][
                "brokerAddrs"
            ] == {"0": gateway}


def test_a_file_sets_it_and_a_killed_brokers_connections_are_reset(tmp_path):
    address, gateway = free_addresses(2)
    settings = f'listen = "{address}"\ndata-dir = "data"\nrocketmq = "{gateway}"\nrocketmq-anonymous = true\n'
    (tmp_path / "broker.toml").write_text(settings)
    with running("join", "--config", tmp_path / "broker.toml") as broker:
        assert any(gateway in line for line in broker.stderr)
        with socket.create_connection(split_address(gateway), PATIENCE_S) as sock:
            assert json.loads(ask(sock, RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER)) == {"topicList": []}
            broker.kill()
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
