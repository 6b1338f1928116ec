"""`mqcluster dev`: running a local group to develop against."""

import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import trio

from mqcluster.cli.io.logs import log_options
from mqcluster.cli.io.terminal import counted, say, show
from mqcluster.cli.options import examples
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.cli.runtime.serving import rocketmq_grpc_option, rocketmq_options
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.cli.runtime.supervision import supervise
from mqcluster.client.client import connect
from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.limits import MAX_BROKERS, MAX_LINK_LIFETIME_S
from mqcluster.protocol.net.address import DEFAULT_ADDRESS, join_address, split_address

_HOST, _FIRST_PORT = split_address(DEFAULT_ADDRESS)
_HTTP_PORT_OFFSET = 80
_POLL_S = 0.2
_CLIENTS_SETTING = {
    "--rocketmq": "namesrvAddr for RocketMQ's clients",
    "--rocketmq-grpc": "Endpoints for RocketMQ's gRPC clients",
}


@click.command(epilog=examples("mqcluster dev", "mqcluster dev --brokers 5 --port 9500 --data-dir ./dev-data"))
@click.option("--brokers", type=click.IntRange(1, MAX_BROKERS), default=3, show_default=True, metavar="N")
@click.option(
    "--port",
    type=click.IntRange(1, 65536 - MAX_BROKERS),
    default=_FIRST_PORT,
    show_default=True,
    metavar="PORT",
    help="The first broker's port. The others count up from it.",
)
@click.option(
    "--http-port",
    type=click.IntRange(1, 65536 - MAX_BROKERS),
    metavar="PORT",
    help=f"The same for HTTP. By default {_HTTP_PORT_OFFSET} above --port, or any that is free.",
)
@rocketmq_grpc_option
@rocketmq_options
@click.option("--data-dir", type=click.Path(path_type=Path), help="Keep the data here. By default it is temporary.")
@log_options
def dev(
    brokers: int,
    port: int,
    http_port: int | None,
    rocketmq: str | None,
    rocketmq_grpc: str | None,
    rocketmq_anonymous: bool,
    data_dir: Path | None,
    log_level: str,
    log_format: str,
) -> None:
    """Run a local group to develop against, until Ctrl-C. It prints the addresses once the group is ready."""
    own_options = {}
    asked = {"--rocketmq": rocketmq, "--rocketmq-grpc": rocketmq_grpc}
    gateways = {option: _gateway_addresses(option, first, brokers) for option, first in asked.items() if first}
    promised = [address for addresses in gateways.values() for address in addresses]
    for number in range(brokers):
        preferred = port + _HTTP_PORT_OFFSET + number
        http = (
            _free_address(http_port + number, "--http-port") if http_port else _preferred_address(preferred, promised)
        )
        own = own_options[_free_address(port + number, "--port")] = ["--http", http]
        for option, addresses in gateways.items():
            own += [option, addresses[number]]
        if gateways and rocketmq_anonymous:
            own.append("--rocketmq-anonymous")
    trio.run(_run, data_dir, ["--log-level", log_level, "--log-format", log_format], own_options, gateways)


def _gateway_addresses(option: str, first: str, count: int) -> list[str]:
    host, port = split_address(first)
    if host != _HOST or not 0 < port <= 65536 - count:
        raise click.BadParameter(
            f"give {_HOST} and the first of {count} ports, such as {_HOST}:9876.", param_hint=option
        )
    return [_free_address(port + number, option) for number in range(count)]


def _free_address(port: int, option: str) -> str:
    """Return the port's address, after checking that it is free."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise BrokerFailed(
            f"cannot listen on port {port}: {error.strerror}. Stop what uses it, or choose another with {option}."
        ) from None
    return join_address(_HOST, port)


def _preferred_address(port: int, promised: list[str]) -> str:
    """Return the port's address if it is free and not promised to a gateway. Otherwise the broker picks a port."""
    with suppress(BrokerFailed, OverflowError):
        if (address := _free_address(port, "--http-port")) not in promised:
            return address
    return join_address(_HOST, 0)


async def _run(
    data_dir: Path | None, options: list[str], own_options: dict[str, list[str]], gateways: dict[str, list[str]]
) -> None:
    addresses = list(own_options)
    async with until_signalled():
        with ExitStack() as stack:
            root = data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mqcluster-dev-")))
            group = LocalGroup(root, addresses, options, own_options)
            async with supervise(group):
                say(f"A group of {counted(len(addresses), 'broker')} is ready.")
                for address, process in group.processes.items():
                    say(f"  {address}  process {process.pid}  log {group.log_file(address)}")
                async with connect(group.servers) as client:
                    links = await client.admin.dashboard_links(MAX_LINK_LIFETIME_S)
                if links:
                    say(f"Dashboard: {next(iter(links.values()))}")
                for option, gateway_addresses in gateways.items():
                    say(f"{_CLIENTS_SETTING[option]}: {';'.join(gateway_addresses)}")
                say("Ctrl-C stops it" + ("." if data_dir else ", and deletes its data. To keep that, give --data-dir."))
                show(group.servers)
                await _watch(group)


async def _watch(group: LocalGroup) -> None:
    """Report each broker that ends. It stays down, since people kill them to try a failover."""
    running = dict(group.processes)
    while running:
        await trio.sleep(_POLL_S)
        for address in [address for address, process in running.items() if process.poll() is not None]:
            del running[address]
            say(group.describe_end(address))
    raise BrokerFailed("every broker has ended. Run the command again to restart them.")
