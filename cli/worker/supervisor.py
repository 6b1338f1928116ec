"""The life of a worker: start the processes, consume, and stop when told to."""

import logging
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio

from mqcluster.cli.runtime.signals import STOP_SIGNALS
from mqcluster.cli.worker.channel import ProcessSettings
from mqcluster.cli.worker.dispatcher import Dispatcher
from mqcluster.cli.worker.pool import Pool
from mqcluster.client.client import connect
from mqcluster.client.consumer.termination import collecting_drains
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.worker")

_INTERRUPTED_S = 0.7


class Supervisor:
    """Joins the group once every process is ready. `consume_options` are those of `Client.consume`."""

    def __init__(
        self, settings: ProcessSettings, processes: int, time_limit_s: float, consume_options: dict[str, Any]
    ) -> None:
        self._settings = settings
        self._pool = Pool(settings, processes)
        self._handler = Dispatcher(self._pool, time_limit_s)
        self._consume_options = {**consume_options, "concurrency": processes * settings.concurrency}
        self._consuming = trio.CancelScope()
        self._drains: list[Callable[[], None]] = []

    async def run(self) -> None:
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            async with background() as nursery:
                pool_ended = trio.Event()
                nursery.start_soon(self._run_pool, pool_ended)
                nursery.start_soon(self._obey, signals)
                nursery.start_soon(self._drain_when_pool_closes)
                try:
                    with self._consuming:
                        await self._consume()
                finally:
                    self._pool.stop()
                    await pool_ended.wait()
        if self._pool.error is not None:
            raise self._pool.error

    async def _run_pool(self, ended: trio.Event) -> None:
        await self._pool.run()
        ended.set()

    async def _consume(self) -> None:
        while not self._pool.is_ready:
            await self._pool.changed.wait()
        async with connect(self._settings.servers, timeout=self._settings.timeout) as client:
            with collecting_drains(self._drains):
                await client.consume(handler=self._handler, group=self._settings.group, **self._consume_options)

    async def _drain_when_pool_closes(self) -> None:
        while not self._pool.is_closed:
            await self._pool.changed.wait()
        for drain in self._drains:
            drain()
        if not self._drains:  # it has not begun
            self._consuming.cancel()

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        first = await anext(signals)
        self._pool.close()
        if first == signal.SIGTERM:
            logger.info("stopping once the running handlers have finished. A second SIGTERM cuts them short")
            await anext(signals)
        self._consuming.cancel()
        await trio.sleep(_INTERRUPTED_S)
        self._pool.kill_busy("told to stop at once")
        await trio.sleep(_INTERRUPTED_S)
        self._pool.kill_all()
