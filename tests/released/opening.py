"""Unpacks released data, and runs brokers on it at the addresses and the time that it was written for."""

import socket
import tarfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

import mqcluster

HERE = Path(__file__).parent
# Whoever listens here may use the data's addresses. It lets several test runs share a machine.
_TURN_ADDRESS = ("127.77.81.1", 19399)
_TURN_PATIENCE_S = 200


def unpack(archive_name, folder):
    with tarfile.open(HERE / archive_name) as archive:
        archive.extractall(folder, filter="data")


@asynccontextmanager
async def turn_at_the_addresses():
    with socket.socket() as listener:
        with trio.fail_after(_TURN_PATIENCE_S):
            while True:
                with suppress(OSError):
                    listener.bind(_TURN_ADDRESS)
                    break
                await trio.sleep(0.1)
        yield


def gateway_of(address):
    return address.replace(":19400", ":19876")


@asynccontextmanager
async def running_brokers(data_dirs, **options):
    """Run a broker for each address in `data_dirs`, with a RocketMQ gateway, and give a client of them."""
    async with turn_at_the_addresses(), AsyncExitStack() as stack:
        for address, data_dir in data_dirs.items():
            gateway = gateway_of(address)
            await stack.enter_async_context(
                mqcluster.embed(data_dir, listen=address, rocketmq=gateway, rocketmq_anonymous=True, **options)
            )
        yield await stack.enter_async_context(mqcluster.connect(list(data_dirs)))
