"""A broker's life: take the directory and the port, open the data, serve, and repair itself when it must."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import trio

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.nameserver.registrar import Registrar
from mqcluster.cluster.server.listener import AuthenticatedConnection, Listener, open_listener
from mqcluster.cluster.server.session import Session
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.wiring import Service
from mqcluster.protocol.errors import BrokerFailed, Damaged
from mqcluster.protocol.net.handshake import Introduction
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.reports import GroupStatus, MemberStatus
from mqcluster.protocol.requests import View
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.util.tasks import Signal, background
from mqcluster.replication.opening import DataDirectory, no_peer_to_repair_from
from mqcluster.replication.snapshot_install import seek_admission
from mqcluster.scheduler.leader.level_sync import LevelSetting
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.identity import Standing
from mqcluster.storage.records import LogDamaged

logger = logging.getLogger("mqcluster.cluster")


class Broker:
    def __init__(self, settings: Settings, directory: DataDirectory, listener: Listener, access: Access) -> None:
        self.address = listener.address
        self.access, self.credentials = access, access.credentials
        self.service: Service | None = None
        self.make_dashboard_link: Callable[[User, float], str] | None = None  # set while it serves a dashboard
        self.gateway: GatewayInfo | None = None  # set if it takes RocketMQ's protocol
        self.left = trio.Event()  # set once it has been removed from its group
        self._settings, self._directory, self._listener = settings, directory, listener
        is_new = directory.identity.standing in (Standing.EMPTY, Standing.NEEDS_SNAPSHOT)
        self._level_setting = LevelSetting(settings.delay_levels_ms, self.address, self.credentials, is_new=is_new)
        self._other_groups: tuple[Listing, ...] = ()
        self._opened = Signal()
        self._stop = trio.CancelScope()
        self._stopped = trio.Event()

    @property
    def repairs(self) -> int:
        return self._directory.repairs

    def view(self) -> View:
        identity = self._directory.identity
        if self.service is None:
            return View(identity.group_name, identity.group_id, 0, False, identity.peers, ())
        return self.service.view()._replace(directory=self._other_groups)

    def _merge_directories(self, service: Service, registrars: list[Registrar]) -> None:
        listings = {listing for registrar in registrars for listing in registrar.directory}
        others = tuple(sorted(listing for listing in listings if listing.name != service.node.log.identity.group_name))
        if others != self._other_groups:
            self._other_groups = service.settings_sync.other_groups = others
            service.node.changed.fire()

    def status(self) -> GroupStatus:
        if self.service is not None:
            return self.service.admin.status()
        identity = self._directory.identity
        members = tuple(MemberStatus(a, "learner" if a == self.address else "unreachable") for a in identity.peers)
        return GroupStatus(identity.group_name, identity.group_id, 0, None, 0, members)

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
        directory, served = self._directory, False
        try:
            with self._closing_service():
                async with background() as nursery:
                    nursery.start_soon(self._listener.serve, self._introduce, self._serve)
                    log, store = await directory.open(self.credentials)
                    served = True
                    self.service = Service(log, store, self._settings, self.credentials)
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
        service.settings_sync.other_groups = self._other_groups
        node.repairer.on_repair = self._directory.count_repair
        nursery.start_soon(node.run)
        nursery.start_soon(service.run_leader_duties)
        nursery.start_soon(service.census.run)
        nursery.start_soon(service.index.run)
        nursery.start_soon(self._become_voter, service)
        nursery.start_soon(self._level_setting.run, node, service.machine.levels, service.levels_changed)
        registrars: list[Registrar] = []
        merge = partial(self._merge_directories, service, registrars)
        for name_server in self._settings.namesrv:
            registrars.append(Registrar(name_server, service, self.address, self._settings.cluster_name, merge))
            nursery.start_soon(registrars[-1].run, self.credentials)
        self._opened.fire()
        await node.health.removed.wait()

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

    async def _serve(self, visitor: AuthenticatedConnection) -> None:
        if not visitor.caller.member_id:
            await Session(self, visitor).serve()
        elif self.service is not None:
            await self.service.node.transport.serve(visitor.caller, visitor.connection)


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
    return min(errors, key=lambda f: (isinstance(f, Damaged), isinstance(f, LogDamaged)), default=None)


@asynccontextmanager
async def open_broker(settings: Settings) -> AsyncIterator[Broker]:
    """Run a broker for the length of the block. It is listening, but may not have found its group yet."""
    access = Access(settings.credentials)
    with (
        lock_directory(settings.data_dir) as disk,
        open_listener(access, settings.listen, settings.advertise) as listener,
    ):
        with _file_errors(settings):
            directory = DataDirectory(disk, listener.address, settings.peers, settings.broker_group)
        broker = Broker(settings, directory, listener, access)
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
