"""What the workloads need of a client library."""

import asyncio


class BaseClient:
    """One connection, tuned for a `mode`: pipelined, spread, awaited, transactional or failover.

    A subclass has these coroutines: `open()`, which returns it; `put(chunk)` and `flush()`; `send(topic, body)`;
    `subscribe(topic)`; `close()`; and if the broker can, `commit(topic, body)` and `put(chunk, due_ms=...)`.
    A chunk is a list of (topic, body, key, tag). A subscription has `poll()`, which waits briefly for messages,
    acknowledges them and returns their bodies' size; `settle()`, which waits for the acknowledgements; and `close()`.

    For the shop it has `send_order(topic, body, key, order_id)`, and `watch(topic, group, handler)`, which returns a
    subscription that also calls `handler(body)`. If the broker deduplicates, it has `put_unique(topic, bodies, ids)`.
    """

    def __init__(self, address, mode):
        self.address = address
        self.mode = mode

    @staticmethod
    def numbered(topic, number):
        return f"{topic}-{number}"

    @staticmethod
    def label(topic, body, key, tag):
        """Return a record in the form that `put` takes. This is done before the clock starts."""
        return topic, body, key, tag


class PushedReader:
    """A subscription whose callback adds to `read_bytes`."""

    read_bytes = 0

    async def poll(self):
        await asyncio.sleep(0.002)
        read_bytes = self.read_bytes
        self.read_bytes = 0
        return read_bytes
