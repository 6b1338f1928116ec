"""Running a broker or a name server with its gateways. The command line starts here, and so never loads a client."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from mqcluster.cluster.auth.authentication import check_loopback
from mqcluster.cluster.broker import Broker, open_broker
from mqcluster.cluster.nameserver.server import NameServer, open_name_server
from mqcluster.cluster.settings import (
    DEFAULT_CHECK_POLICY,
    DEFAULT_CLUSTER_NAME,
    DEFAULT_DEDUP_WINDOW_S,
    DEFAULT_MIN_FREE_BYTES,
    DEFAULT_RETENTION_S,
    DEFAULT_STATE_CHECK_INTERVAL_S,
    Settings,
    parse_hours,
)
from mqcluster.protocol.auth.credentials import CredentialsPath
from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.net.address import DEFAULT_ADDRESS, parse_address, parse_addresses
from mqcluster.protocol.registry import DEFAULT_NAMESRV_ADDRESS
from mqcluster.protocol.util.background_log import install_last_resort
from mqcluster.protocol.util.sizes import Size, to_bytes
from mqcluster.protocol.util.times import DEFAULT_TIMEOUT_S, Duration, to_delays_ms, to_seconds
from mqcluster.replication.raft.timeouts import DEFAULT_ELECTION_TIMEOUT_S
from mqcluster.scheduler.leader.back_check import CheckPolicy


class RunningBroker(NamedTuple):
    """A broker that listens, and the timeout for the calls of a client that is embedded with it."""

    broker: Broker
    timeout_s: float


@asynccontextmanager
async def run_broker(
    data_dir: str | os.PathLike[str],
    *,
    listen: str = DEFAULT_ADDRESS,
    peers: str | Iterable[str] = (),
    advertise: str | None = None,
    broker_group: str | None = None,
    cluster_name: str = DEFAULT_CLUSTER_NAME,
    namesrv: str | Iterable[str] = (),
    http: str | None = None,
    rocketmq: str | None = None,
    rocketmq_grpc: str | None = None,
    rocketmq_anonymous: bool = False,
    credentials: CredentialsPath = None,
    election_timeout: Duration = DEFAULT_ELECTION_TIMEOUT_S,
    auto_create_topics: bool = True,
    max_body_bytes: Size = MAX_BODY_BYTES,
    delay_levels: str | Sequence[Duration] | None = None,
    retention: Duration = DEFAULT_RETENTION_S,
    retention_bytes: Size | None = None,
    delete_hours: str | Iterable[int] = (),
    dedup_window: Duration = DEFAULT_DEDUP_WINDOW_S,
    min_free_bytes: Size = DEFAULT_MIN_FREE_BYTES,
    transaction_timeout: Duration = DEFAULT_CHECK_POLICY.first_ms / 1000,
    transaction_check_interval: Duration = DEFAULT_CHECK_POLICY.interval_ms / 1000,
    transaction_check_max: int = DEFAULT_CHECK_POLICY.max_checks,
    state_check_interval: Duration = DEFAULT_STATE_CHECK_INTERVAL_S,
    timeout: Duration = DEFAULT_TIMEOUT_S,
) -> AsyncIterator[RunningBroker]:
    """Run a full member of a broker group for the length of the block. Without `peers` it is a group of one.

    The block starts once the broker listens, which may be before its group has a leader. Leaving it hands
    the leadership over. If the broker cannot go on, the block is cancelled and `BrokerFailed` is raised.
    """
    settings = Settings(
        data_dir=Path(data_dir),
        listen=parse_address(listen),
        advertise=None if advertise is None else parse_address(advertise),
        peers=parse_addresses(peers),
        broker_group=broker_group,
        election_timeout_s=to_seconds("election_timeout", election_timeout),
        auto_create_topics=auto_create_topics,
        dedup_window_s=to_seconds("dedup_window", dedup_window),
        min_free_bytes=to_bytes("min_free_bytes", min_free_bytes),
        check_policy=CheckPolicy(
            first_ms=round(to_seconds("transaction_timeout", transaction_timeout) * 1000),
            interval_ms=round(to_seconds("transaction_check_interval", transaction_check_interval) * 1000),
            max_checks=transaction_check_max,
        ),
        credentials=credentials,
        namesrv=parse_addresses(namesrv),
        cluster_name=cluster_name,
        retention_s=to_seconds("retention", retention),
        retention_bytes=None if retention_bytes is None else to_bytes("retention_bytes", retention_bytes),
        delete_hours=parse_hours(delete_hours) if isinstance(delete_hours, str) else tuple(delete_hours),
        max_body_bytes=to_bytes("max_body_bytes", max_body_bytes),
        delay_levels_ms=None if delay_levels is None else to_delays_ms("a delay level", delay_levels),
        state_check_interval_s=to_seconds("state_check_interval", state_check_interval),
    )
    timeout_s = to_seconds("timeout", timeout)
    if credentials is None:
        check_loopback([address for address in (http, rocketmq, rocketmq_grpc) if address])
    install_last_resort()
    async with open_broker(settings) as broker, AsyncExitStack() as gateways:
        if rocketmq is not None:
            await gateways.enter_async_context(_rocketmq_gateway(broker, rocketmq, rocketmq_anonymous, settings))
        if rocketmq_grpc is not None:
            await gateways.enter_async_context(_grpc_gateway(broker, rocketmq_grpc, rocketmq_anonymous, settings))
        if http is not None:
            from mqcluster.gateway.http.server import open_http  # late, since most brokers never need it

            await gateways.enter_async_context(open_http(broker, parse_address(http)))
        yield RunningBroker(broker, timeout_s)


@asynccontextmanager
async def embed_name_server(
    *,
    listen: str = DEFAULT_NAMESRV_ADDRESS,
    advertise: str | None = None,
    credentials: CredentialsPath = None,
    rocketmq: str | None = None,
    rocketmq_anonymous: bool = False,
) -> AsyncIterator[str]:
    """Run a name server for the length of the block, and give its address."""
    install_last_resort()
    async with (
        open_name_server(parse_address(listen), advertise and parse_address(advertise), credentials) as server,
        nullcontext() if rocketmq is None else _rocketmq_gateway(server, rocketmq, rocketmq_anonymous),
    ):
        yield server.address


def _rocketmq_gateway(
    server: Broker | NameServer, address: str, anonymous: bool, settings: Settings | None = None
) -> AbstractAsyncContextManager[str]:
    from mqcluster.gateway.rocketmq.server import open_gateway

    return open_gateway(server, parse_address(address), anonymous=anonymous, settings=settings)


def _grpc_gateway(
    broker: Broker, address: str, anonymous: bool, settings: Settings
) -> AbstractAsyncContextManager[None]:
    try:
        from mqcluster.gateway.rocketmq_grpc.server import open_grpc_gateway
    except ModuleNotFoundError as error:
        raise BrokerFailed(
            f"--rocketmq-grpc needs {error.name}. Install mqcluster with the extra [rocketmq]."
        ) from None
    creates_topics = settings.auto_create_topics
    return open_grpc_gateway(broker, parse_address(address), anonymous=anonymous, creates_topics=creates_topics)
