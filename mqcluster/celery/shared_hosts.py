"""One client for each process, however many connections Celery's pools open."""

import os
import threading
from collections import Counter
from typing import NamedTuple

from mqcluster import blocking
from mqcluster.celery.virtual_host import VirtualHost


class Target(NamedTuple):
    """What a connection is to."""

    servers: str | None
    credentials: str | None
    virtual_host: str


class SharedHosts:
    """The virtual hosts that are in use. Each is closed with its last connection."""

    def __init__(self) -> None:
        self.forget_all()

    def forget_all(self) -> None:
        self._lock = threading.Lock()
        self._by_target: dict[Target, VirtualHost] = {}
        self._connections: Counter[VirtualHost] = Counter()

    def acquire(self, target: Target) -> VirtualHost:
        with self._lock:
            if target not in self._by_target:
                client = blocking.connect(target.servers, credentials=target.credentials)
                self._by_target[target] = VirtualHost(client, target.virtual_host)
            host = self._by_target[target]
            self._connections[host] += 1
            return host

    def release(self, host: VirtualHost) -> None:
        with self._lock:
            if host not in self._connections:  # it is the parent process's
                return
            self._connections[host] -= 1
            if self._connections[host]:
                return
            del self._connections[host]
        self.retire(host)
        host.client.close()

    def retire(self, host: VirtualHost) -> None:
        """Give later connections a new client."""
        with self._lock:
            self._by_target = {target: each for target, each in self._by_target.items() if each is not host}


shared_hosts = SharedHosts()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_hosts.forget_all)
