"""Where the servers of a run live: all on loopback, or each in a network namespace of its own."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import count

_SUBNET = "10.77.0"
_HOSTS = range(2, 255)


class Loopback:
    """Puts every server on a loopback address, and cuts links by switches."""

    server_options = ()
    client_credentials = None

    def __init__(self, switches, cleanup):
        self._switches = switches
        self._cleanup = cleanup
        self._gateways = {}

    def new_address(self):
        """Pick a port, and keep it bound so that nothing else is given it while its server is down."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def gateway_of(self, address, grpc=False):
        """Return where a broker takes one of RocketMQ's protocols."""
        if (address, grpc) not in self._gateways:
            self._gateways[address, grpc] = self.new_address()
        return self._gateways[address, grpc]

    def entry(self, address):
        """Return the command that runs another on this server's host."""
        return []

    def cut(self, links):
        """For the length of the block, nothing passes from the first of each pair to the second."""
        return self._switches.throw({("cut", *link): True for link in links})


class Namespaces(Loopback):
    """Hosts on a bridge, with TLS. nftables drops the packets between brokers; the clients share the bridge's host.

    No namespace has a name, so each goes when its last process does.
    """

    def __init__(self, switches, cleanup):
        super().__init__(switches, cleanup)
        if not is_isolated():
            raise RuntimeError("the bridge must be made in a network namespace that has nothing else")
        self._holders = {}
        self._numbers = iter(_HOSTS)
        self._tables = count()
        _ip([], "link set lo up", "link add hub type bridge", f"addr add {_SUBNET}.1/24 dev hub", "link set hub up")
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        options = ["--dir", f"{folder}/access", "--hosts", ",".join(f"{_SUBNET}.{number}" for number in _HOSTS)]
        subprocess.run([sys.executable, "-m", "mqcluster", "access", "init", *options], check=True, capture_output=True)
        self.server_options = ("--credentials", f"{folder}/access/server")
        self.client_credentials = f"{folder}/access/users/admin.toml"

    def new_address(self):
        number = next(self._numbers)
        pipe = subprocess.PIPE
        address = f"{_SUBNET}.{number}:{9400 + number}"
        holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
        self._holders[address] = self._cleanup.enter_context(holder).pid
        holder.stdout.readline()
        near = f"host{number}"
        _ip([], f"link add {near} type veth peer name eth0 netns {holder.pid}", f"link set {near} master hub up")
        _ip(self.entry(address), "link set lo up", f"addr add {_SUBNET}.{number}/24 dev eth0", "link set eth0 up")
        return address

    def gateway_of(self, address, grpc=False):
        return f"{address.partition(':')[0]}:{8081 if grpc else 9876}"

    def entry(self, address):
        return ["nsenter", f"--net=/proc/{self._holders[address]}/ns/net"]

    @contextmanager
    def cut(self, links):
        links = set(links)
        table = f"ip cut{next(self._tables)}"
        sources = {}
        for source, sink in (wired := {link for link in links if self._holders.keys() >= set(link)}):
            sources.setdefault(sink, []).append(source.partition(":")[0])
        for sink, hosts in sources.items():
            rule = f"type filter hook input priority 0; ip saddr {{ {', '.join(hosts)} }} drop;"
            self._nft(sink, f"table {table} {{\nchain input {{ {rule} }}\n}}")
        try:
            with super().cut(links - wired):
                yield
        finally:
            for sink in sources:
                self._nft(sink, f"delete table {table}")

    def _nft(self, address, script):
        subprocess.run([*self.entry(address), "nft", "-f", "-"], input=script + "\n", text=True, check=True)


def _ip(entry, *commands):
    subprocess.run([*entry, "ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def is_isolated():
    return os.environ.get("FAULTSUITE_ISOLATED") == str(os.getpid())


def isolate():
    """Start this program again, as root of a user namespace with a network of its own."""
    os.environ["FAULTSUITE_ISOLATED"] = str(os.getpid())
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]])
