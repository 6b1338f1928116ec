"""Running a relay as a process's whole job."""

import logging
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from mqcluster.blocking import Client
from mqcluster.protocol.errors import GroupReplaced

logger = logging.getLogger("mqcluster.outbox")


def relay_until_signalled(connect: Callable[[], Client], relay: Callable[[Client, threading.Event], None]) -> None:
    """Call `relay` with a client, and an event that SIGTERM sets. After a restore, call it again with a new client."""
    stop = threading.Event()
    # On a thread, since the signal may come while this one holds the event's lock.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    replaced = False
    with suppress(KeyboardInterrupt):
        while not stop.is_set():
            try:
                with connect() as client:
                    if replaced:
                        logger.warning("connected to the new broker group")
                    relay(client, stop)
                return
            except GroupReplaced as error:
                logger.warning("connecting again, since %s", error)
                replaced = True
