"""Spring Boot's starter, and Apache's Python client on the C++ library."""

import json

import trio
from e2e.rocketmq_clients.programs import output_of, python_cpp_command, spring_command
from support import lone_broker

from mqcluster.protocol.auth.secret import load_secret
from tests.gateway.rocketmq.remoting import address_of

FROM_SPRING = ["retried", "checked", "delayed", "batch 1", "batch 2", "orderly"]
FROM_PYTHON = ["sync", "retried", "squeeze me " * 1000, "delayed", "one-way"]


def test_a_spring_boot_application_sends_and_listens(target, native, tmp_path):
    native.admin.create_topic("spring")  # or its listener would wait for the next route
    lines = output_of([*spring_command(target.name_servers, tmp_path), str(len(FROM_SPRING))], tmp_path)
    assert sorted(line.removeprefix("handled ") for line in lines if line.startswith("handled ")) == sorted(FROM_SPRING)


def expect_python_to_pass(name_servers, home, *keys):
    lines = output_of([*python_cpp_command(), name_servers, "python", str(len(FROM_PYTHON)), *keys], home)
    assert sorted(map(json.loads, lines)) == [[body, "paid", "o-1", "eu"] for body in sorted(FROM_PYTHON)]


def test_the_python_client_sends_and_consumes(target, tmp_path):
    expect_python_to_pass(target.name_servers, tmp_path)


async def test_the_python_client_signs_its_requests(tmp_path):
    async with lone_broker(tmp_path / "broker", rocketmq="127.0.0.1:0", delay_levels="10ms") as broker:
        await broker.client.admin.topics()
        await trio.to_thread.run_sync(
            expect_python_to_pass, address_of(broker), tmp_path, "local", load_secret().decode()
        )
