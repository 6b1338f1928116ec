"""`send` from another thread. Most need no task on trio's thread, which halves the cost of the bridge."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import trio

from mqcluster.client.bridge.trio_thread import Bridge, Job
from mqcluster.client.client import Client
from mqcluster.client.producer.batches import Batch
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, Record, SendOptions, make_record
from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.times import Duration


def send(
    bridge: Bridge,
    client: Client,
    /,
    topic: str,
    body: Body,
    *,
    tag: str | None = None,
    keys: Sequence[str] | None = None,
    shard_key: str | None = None,
    timeout: Duration | None = None,
    **options: Unpack[SendOptions],
) -> Job[Receipt]:
    """Start a send. It takes the arguments of `Client.send`."""
    job: Job[Receipt] = Job(bridge)
    record = make_record(body, tag, keys, shard_key, options)
    if not bridge.soon(_start, job, client, topic, record, client._seconds(timeout)):
        job.finish(error=bridge.why_gone())
    return job


def _start(job: Job[Receipt], client: Client, topic: str, record: Record, timeout_s: float) -> None:
    """On trio's thread: add the message to a request at once, or else start a task that waits until it can."""
    try:
        added = client._sender.add_now(topic, record, timeout_s, trio.current_time() + timeout_s)
    except Exception:  # noqa: BLE001 - the task meets it again, and raises it to the caller
        added = None
    if added is None:
        job.bridge.start(job, partial(client._store, topic, record, timeout_s))
    else:
        batch, index = added
        batch.call_when_done(partial(_finish, job, batch), index)


def _finish(job: Job[Receipt], batch: Batch, index: int) -> None:
    try:
        receipt = batch.receipt(index)
    except Error as error:
        job.finish(error=error)
    else:
        job.finish(receipt)
