"""The broker processes of one broker group."""

import shutil
import signal
from contextlib import suppress

import trio

import mqcluster
from faultsuite.seams.undo import UndoJournal
from faultsuite.servers import Servers, Stuck
from mqcluster.storage.watermark import WATERMARK_FILE

PROBE_TOPIC = "probe"


class Group(Servers):
    """One broker group's processes and data directories."""

    kind = "broker"

    def __init__(self, cluster, name, size):
        super().__init__(cluster, size)
        self.name = name
        self.size = size
        self.switches = cluster.switches
        self.truncates_log = cluster.truncates_log

    @property
    def client(self):
        return self.cluster.client

    def arguments(self, address):
        options = ["--peers", ",".join(self.members), "--broker-group", self.name]
        options += ["--namesrv", ",".join(names)] if (names := self.cluster.name_servers.members) else []
        if self.cluster.has_gateways:
            options += ["--rocketmq", self.cluster.hosts.gateway_of(address), "--rocketmq-anonymous"]
            options += ["--rocketmq-grpc", self.cluster.hosts.gateway_of(address, grpc=True)]
        patches = ",".join(self.cluster.patches)
        return ["-m", "faultsuite.launcher", self.cluster.folder, address, self.data_dir(address), patches, *options]

    def data_dir(self, address):
        return self.log_file(address).with_suffix("")

    def journal(self, address):
        return UndoJournal(self.data_dir(address))

    async def stop(self, *addresses):
        self.may_exit.update(dict.fromkeys(addresses, 0))
        self.signal(addresses, signal.SIGTERM)
        for address in addresses:
            await self.until(f"{address} to stop", lambda address=address: not self.is_running(address))
            self.forget_exit(address)

    def forget_exit(self, address):
        """Stop allowing an exit. One that was not as allowed stays for `crashes` to find."""
        status = self.may_exit.pop(address)
        if address in self.processes and self.processes[address].poll() == status:
            del self.processes[address]

    def wipe(self, address):
        for folder in (self.journal(address).folder, self.data_dir(address)):
            shutil.rmtree(folder)

    # Waiting

    async def status(self):
        statuses = {status.name: status for status in await self.client.admin.status()}
        if self.name not in statuses:
            raise mqcluster.Unavailable(f"no name server lists {self.name}")
        return statuses[self.name]

    async def leader(self):
        async def leader():
            return (await self.status()).leader

        return await self.retry("a leader", leader)

    async def until_founded(self):
        def is_bootstrapped():
            for address in self.crashes():
                raise Stuck(f"{address} did not start:\n{self.log_file(address).read_text()}")
            return all((self.data_dir(address) / WATERMARK_FILE).exists() for address in self.members)

        await self.until("the group to bootstrap", is_bootstrapped)

    async def until_deposed(self, address):
        async def is_deposed():
            return await self.leader() != address

        await self.retry(f"another leader than {address}", is_deposed)

    async def until_whole(self):
        async def is_whole():
            status = await self.status()
            voting = {member.address for member in status.members if member.role in ("leader", "follower")}
            return status.leader and voting == set(self.members) and len(voting) == len(status.members)

        await self.retry("every broker to be a voter that the leader hears", is_whole)

    async def until_level(self):
        """Wait until each broker has had the whole log. Under load, they seldom all have it at one moment."""
        caught_up = set()

        async def is_level():
            members = (await self.status()).members
            caught_up.update(member.address for member in members if member.lag == 0)
            return all(member.address in caught_up for member in members)

        await self.until_whole()
        await self.retry("every broker to have the whole log", is_level)

    async def until_repaired(self):
        await self.until_whole()
        await self.retry("a scrub to end", self.client.admin.scrub)
        await self.until_whole()

    async def until_writable(self):
        await self.retry("a send to be stored", lambda: self.client.send(PROBE_TOPIC, b"", broker_group=self.name))

    # Membership

    def add(self):
        self.members.append(address := self.cluster.hosts.new_address())
        self.start(address)
        return address

    async def remove(self, address):
        async def leave():
            with suppress(mqcluster.NotFound):
                await self.client.admin.leave(address)
            # A broker that is killed just as it leaves joins again when it is started.
            with trio.move_on_after(2):
                await self.until("an exit", lambda: address in self.processes and not self.is_running(address))
                return True
            return False

        self.may_exit[address] = 0
        await self.retry(f"{address} to leave and exit", leave)
        self.forget_exit(address)
        self.members.remove(address)
