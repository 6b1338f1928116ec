"""The one client of a process."""

import os
import threading

from mqcluster import blocking
from mqcluster.django.settings import ClientSettings, read_settings
from mqcluster.protocol.errors import Unavailable

_clients: dict[ClientSettings, blocking.Client] = {}  # it has at most one
# By process id. A lock that was held at a fork stays held, and one from before gevent's patches blocks every greenlet.
_locks: dict[int, threading.Lock] = {}


def get_client() -> blocking.Client:
    """Return the client that all threads share. It connects at the first call, and is closed at exit.

    It is replaced if it has been closed, or if the settings have changed, as they may between tests.
    """
    settings = read_settings()
    if (client := _open_client_for(settings)) is not None:
        return client
    lock = _locks.setdefault(os.getpid(), threading.Lock())
    # Without a limit, while the brokers are down, the last caller would wait for the timeouts of all the others.
    if not lock.acquire(timeout=min(settings.timeout, threading.TIMEOUT_MAX)):
        raise Unavailable(f"the deadline passed, and nothing was done: cannot reach {settings.servers}.")
    try:
        if (client := _open_client_for(settings)) is None:
            while _clients:
                _, outdated = _clients.popitem()
                outdated.close()
            client = _clients[settings] = blocking.connect(**settings._asdict())
        return client
    finally:
        lock.release()


def _open_client_for(settings: ClientSettings) -> blocking.Client | None:
    client = _clients.get(settings)
    return None if client is None or client.closed else client
