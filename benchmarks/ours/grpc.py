"""RocketMQ's Java gRPC client on three brokers."""

import trio

import mqcluster
from benchmarks import grpc_load
from benchmarks.bench import TOPIC
from benchmarks.ours.group import settled
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses


class GrpcGroup(LocalGroup):
    """Three brokers, each with a gRPC port that takes clients without keys."""

    def __init__(self, root, options=()):
        addresses = free_addresses(6)
        ports = dict(zip(addresses[:3], addresses[3:], strict=True))
        own_options = {address: ["--rocketmq-grpc", port] for address, port in ports.items()}
        super().__init__(root, list(ports), ["--rocketmq-anonymous", *options], own_options)
        self.endpoints = ";".join(ports.values())


async def _until_ready(group):
    async with mqcluster.connect(group.servers) as client:
        await settled(client)


def rates(bench):
    with bench.scratch() as root, GrpcGroup(root) as group:
        trio.run(_until_ready, group)
        return grpc_load.measure(bench, group.endpoints, TOPIC)
