"""A broker's life: take the directory and the port, open the data, serve, and repair itself when it must."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import trio

from mqcluster.cluster.auth.acl import check_request
from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.handlers.any_broker import AnyBrokerHandlers
from mqcluster.cluster.leader.feature_level import check_can_open
from mqcluster.cluster.leader.term import LeaderTerm
from mqcluster.cluster.nameserver.registrar import Registrar
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import Handler, find_handlers
from mqcluster.cluster.server.listener import AuthenticatedConnection, Listener, open_listener
from mqcluster.cluster.server.session import Session
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.stats.counters import MetricsSnapshot
from mqcluster.cluster.stats.status import cause_ofy
from mqcluster.cluster.stats.summary import Summary, summarise
from mqcluster.cluster.wiring import Service
from mqcluster.protocol.auth.quotas import Creation
from mqcluster.protocol.errors import BrokerFailed, Damaged, InvalidRequest, NotLeader, Unavailable
from mqcluster.protocol.feature_levels import BASE_FEATURE_LEVEL
from mqcluster.protocol.net.handshake import Introduction
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.reports import GroupStatus, MemberStatus
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Signal, background
from mqcluster.protocol.views import View
from mqcluster.replication.opening import DataDirectory, no_peer_to_repair_from
from mqcluster.replication.raft.membership import feature_level_in_use
from mqcluster.replication.snapshot_install import seek_admission
from mqcluster.scheduler.leader.level_sync import LevelSetting
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.identity import Standing
from mqcluster.storage.records import LogDamaged

logger = logging.getLogger("mqcluster.cluster")


class Broker:
    """One broker, from its start to its stop. It opens its data again after each repair that needs that."""

    def __init__(
        self, settings: Settings, directory: DataDirectory, listener: Listener, access: Access, supervisor: Supervisor
    ) -> None:
        self.address = listener.address
        self.access = access
        self.credentials = access.credentials
        self.supervisor = supervisor
        self.usage = listener.usage
        self.service: Service | None = None  # set while its data is open
        self.make_dashboard_link: Callable[[User, float], str] | None = None  # set while it serves a dashboard
        self.gateway: GatewayInfo | None = None  # set if it takes RocketMQ's protocol
        self.left = trio.Event()  # set once it has been removed from its group
        self._any_broker = AnyBrokerHandlers(self)
        self.handlers = find_handlers([self._any_broker])
        self._settings = settings
        self._directory = directory
        self._listener = listener
        is_new = directory.identity.standing in (Standing.EMPTY, Standing.NEEDS_SNAPSHOT)
        self._level_setting = LevelSetting(settings.delay_levels_ms, self.address, self.credentials, is_new=is_new)
        self._other_groups: tuple[Listing, ...] = ()
        self._opened = Signal()
        self._stop = trio.CancelScope()
        self._stopped = trio.Event()

    # What the gateways ask of it

    @property
    def repairs(self) -> int:
        return self._directory.repairs

    def view(self) -> View:
        if self.service is not None:
            return self.service.view()
        identity = self._directory.identity
        return View(
            identity.group_name, identity.group_id, term=0, leading=False, members=identity.peers, unreachable=()
        )

    def status(self) -> GroupStatus:
        if self.service is not None:
            return self.service.status()._replace(slowed=self.usage.slowed_users())
        identity = self._directory.identity
        members = tuple(
            MemberStatus(peer, "learner" if peer == self.address else "unreachable") for peer in identity.peers
        )
        return GroupStatus(identity.group_name, identity.group_id, 0, None, 0, members)

    def cause_ofy(self) -> str | None:
        """Return None if it votes and is up to date in a group with a leader. Then another may be restarted."""
        if self.service is None:
            return "it is waiting for its peers, or copying their data"
        return cause_ofy(self.service.node)

    def metrics(self) -> MetricsSnapshot | None:
        """Return None while its data is not open."""
        return None if self.service is None else self.service.metrics()

    async def summary(self) -> Summary | None:
        """Summarise every topic and consumer group. Return None while its data is not open."""
        if (service := self.service) is None:
            return None
        statistics = await service.statistics.recent()
        return await summarise(statistics, TimeSlices(service.node.heartbeat_priority))

    async def yield_to_heartbeats(self) -> None:
        if self.service is not None:
            await self.service.node.heartbeat_priority.yield_to_heartbeats()

    # What a session asks of it

    def check_rights(self, request: Request[Any], user: User) -> None:
        if not user.peer:
            check_request(user, request, lambda: self.leader_term().implied_rights)

    def handler_for(self, request: Request[Any]) -> Handler:
        kind = type(request)
        handler = self.handlers.get(kind) or self.leader_term().handlers.get(kind)
        if handler is None:
            raise InvalidRequest(f"{self.address} is a broker, and this request is for a name server.")
        if request.feature_level > BASE_FEATURE_LEVEL:
            if self.service is None:
                raise Unavailable("this broker has no data yet")
            self.service.feature_level.check_request(request)
        return handler

    async def claim(self, user: User, creation: Creation) -> None:
        await self.leader_term().claims.claim(user, creation)

    def leader_term(self) -> LeaderTerm:
        """Return the present term, or raise `NotLeader`."""
        if self.service is None or (leader := self.service.leader) is None:
            raise NotLeader("this broker does not lead")
        return leader

    def is_heartbeat_late(self) -> bool:
        return self.service is not None and self.service.node.heartbeat_priority.is_late()

    def has_room_in_log(self, connection: ConnectionContext) -> bool:
        return self.service is None or not self.service.node.is_congested_for(connection)

    async def wait_for_room_in_log(self, connection: ConnectionContext) -> None:
        while self.service is not None and not self.has_room_in_log(connection):
            await self.service.node.progressed.wait()

    # Its life

    async def wait_for_change(self) -> None:
        await (self._opened if self.service is None else self.service.node.changed).wait()

    async def wait_until_voting(self) -> Service:
        while True:
            if self.service is not None:
                replica = self.service.node.replica
                if replica.id in replica.membership.applied.voters:
                    return self.service
            await self.wait_for_change()

    async def stop(self) -> None:
        """Hand over the lead, save a checkpoint, and close."""
        if self.service is not None:
            await self.service.step_aside()
        self._stop.cancel()
        await self._stopped.wait()

    async def run(self) -> None:
        try:
            with self._stop:
                while not self.left.is_set():
                    await self._run_once()
        finally:
            self._stopped.set()

    async def _run_once(self) -> None:
        """Serve until the data must be opened again. Every connection ends with it."""
        directory = self._directory
        served = False
        try:
            with self._closing_service():
                async with background() as nursery:
                    nursery.start_soon(self._listener.serve, self._introduce, self._serve)
                    log, store = await directory.open(self.credentials, self._settings.timeouts)
                    check_can_open(feature_level_in_use(store), self._settings.data_dir)
                    served = True
                    self.service = Service(
                        log,
                        store,
                        self._settings,
                        self.credentials,
                        self.supervisor,
                        lambda: self._other_groups,
                        self._any_broker.find_client,
                    )
                    await self._take_part(self.service, nursery)
        except BaseException as raised:
            failure = _failure_in(raised)
            if failure is None:
                raise
            if not isinstance(failure, Damaged) or not served:
                raise failure from None
            if not isinstance(failure, LogDamaged):
                directory.start_over(failure)
            elif len(directory.identity.peers) == 1:
                raise no_peer_to_repair_from(directory.disk, failure) from None
            else:
                logger.warning("%s; opening the log again", failure)
        else:
            directory.leave()
            logger.info("this broker has left group %r", directory.identity.group_name)
            self.left.set()

    async def _take_part(self, service: Service, nursery: trio.Nursery) -> None:
        """Run as a member, and return on being removed."""
        node = service.node
        node.repairer.on_repair = self._directory.count_repair
        nursery.start_soon(service.run)
        keep_running = self.supervisor.keep_running
        nursery.start_soon(keep_running, Part.DUTY, "becoming a voter", partial(self._become_voter, service))
        report_levels = partial(self._level_setting.run, node, service.machine.levels, service.levels_changed)
        nursery.start_soon(keep_running, Part.DUTY, "reporting the delay levels", report_levels)
        registrars: list[Registrar] = []
        merge = partial(self._merge_directories, service, registrars)
        cluster = self._settings.cluster_name
        for name_server in self._settings.namesrv:
            registrar = Registrar(name_server, service, service.machine.topics, self.address, cluster, merge)
            registrars.append(registrar)
            register = partial(registrar.run, self.credentials, node.changed)
            nursery.start_soon(keep_running, Part.REGISTRAR, f"registering with {name_server}", register)
        self._opened.fire()
        await node.health.removed.wait()

    def _merge_directories(self, service: Service, registrars: list[Registrar]) -> None:
        """Take the other broker groups from all the name servers together, since each may know only some."""
        listings = {listing for registrar in registrars for listing in registrar.directory}
        others = tuple(sorted(listing for listing in listings if listing.name != service.node.log.identity.group_name))
        if others != self._other_groups:
            self._other_groups = others
            service.node.changed.fire()

    async def _become_voter(self, service: Service) -> None:
        replica = service.node.replica
        if replica.id not in replica.membership.applied.voters:
            await seek_admission(service.node, self.address, self._settings.peers, self.credentials)
            await self.wait_until_voting()
            logger.info("caught up with the group, and voting")

    @contextmanager
    def _closing_service(self) -> Iterator[None]:
        sound = True
        try:
            yield
        except BaseException as raised:
            # After a failure the state may hold half an entry, and must not be saved.
            sound = not _errors_in(raised)
            raise
        finally:
            self.service = None
            self._directory.close(checkpoint=sound)

    def _introduce(self) -> Introduction:
        log = None if self.service is None else self.service.node.log
        me = self._directory.identity if log is None else log.identity
        applied_index = 0 if log is None else log.applied.index
        return Introduction(
            self.address, me.member_id, me.group_name, me.group_id, me.peers, me.initial_members, applied_index
        )

    async def _serve(self, authenticated: AuthenticatedConnection) -> None:
        if not authenticated.caller.member_id:
            await Session(self, authenticated).serve()
        elif self.service is not None:
            await self.service.node.transport.serve(authenticated.caller, authenticated.connection)


def _errors_in(raised: BaseException) -> list[BaseException]:
    """Flatten an exception or a group, leaving out cancellations."""
    if isinstance(raised, BaseExceptionGroup):
        return [error for member in raised.exceptions for error in _errors_in(member)]
    return [] if isinstance(raised, trio.Cancelled) else [raised]


def _failure_in(raised: BaseException) -> BaseException | None:
    """Return the gravest failure in an exception or a group, if it holds nothing else."""
    errors = _errors_in(raised)
    if not all(isinstance(error, BrokerFailed | OSError) for error in errors):
        return None
    return min(errors, key=lambda error: (isinstance(error, Damaged), isinstance(error, LogDamaged)), default=None)


@asynccontextmanager
async def open_broker(settings: Settings) -> AsyncIterator[Broker]:
    """Run a broker for the length of the block. It is listening, but may not have found its group yet."""
    access = Access(settings.credentials)
    supervisor = Supervisor()
    with (
        lock_directory(settings.data_dir) as disk,
        open_listener(access, supervisor, settings.listen, settings.advertise) as listener,
    ):
        with _file_errors(settings):
            directory = DataDirectory(disk, listener.address, settings.peers, settings.broker_group)
        broker = Broker(settings, directory, listener, access, supervisor)
        logger.info("listening on %s, with data in %s", listener.bound_address, settings.data_dir)

        async def run() -> None:
            with _file_errors(settings):
                await broker.run()

        async with background() as nursery:
            nursery.start_soon(run)
            yield broker
            await broker.stop()


@contextmanager
def _file_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BrokerFailed(
            f"cannot use the data directory {settings.data_dir}: {error}. "
            "Check its permissions and its disk, or choose another with --data-dir."
        ) from None
