"""A cluster's access folder, made and changed with the real commands."""

import shlex
from contextlib import asynccontextmanager

import trio
from click.testing import CliRunner
from support import PATIENCE_S

import mqcluster
from mqcluster.cli.main import main
from mqcluster.protocol.auth.credentials import Credentials, load_credentials
from mqcluster.protocol.net.handshake import CLIENT, connect_to


class Operator:
    def __init__(self, path):
        self.path, self.server = path, path / "server"
        self.run("access init --hosts broker.test")

    def run(self, command, status=0):
        result = CliRunner().invoke(main, [*shlex.split(command), "--dir", str(self.path)])
        assert result.exit_code == status, result.output
        return result.output

    def file_of(self, name):
        return self.path / "users" / f"{name}.toml"

    def add(self, name, rights):
        self.run(f"user add {name} {rights}")
        return self.file_of(name)

    def connect(self, broker, name):
        return mqcluster.connect(broker.address, credentials=self.file_of(name), timeout=PATIENCE_S)


@asynccontextmanager
async def session(broker, credentials, caller=CLIENT):
    credentials = credentials if isinstance(credentials, Credentials) else load_credentials(credentials)
    with trio.fail_after(PATIENCE_S):
        async with connect_to(broker.address, credentials, caller) as (connection, _):
            yield connection
