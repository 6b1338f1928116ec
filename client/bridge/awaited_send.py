"""An awaited send from another thread. Most need no task of their own, which halves what crossing costs."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import trio

from mqcluster.client.bridge.trio_thread import Bridge, Job
from mqcluster.client.client import Client
from mqcluster.client.producer.batches import Batch
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, Draft, SendOptions, draft_message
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
    job: Job[Receipt] = Job(bridge)
    draft = draft_message(body, tag, keys, shard_key, options)
    if not bridge.soon(_start, job, client, topic, draft, client._seconds(timeout)):
        job.finish(error=bridge.why_gone())
    return job


def _start(job: Job[Receipt], client: Client, topic: str, draft: Draft, timeout_s: float) -> None:
    try:
        added = client._sender.add_now(topic, draft, timeout_s, trio.current_time() + timeout_s)
    except Exception:  # noqa: BLE001 - the task meets it again, and raises it to the caller
        added = None
    if added is None:
        job.bridge.start(job, partial(client._store, topic, draft, timeout_s))
    else:
        added[0].callbacks.append((_finish, (job, *added)))


def _finish(sent: tuple[Job[Receipt], Batch, int]) -> None:
    job, batch, index = sent
    try:
        receipt = batch.receipt(index)
    except Error as error:
        job.finish(error=error)
    else:
        job.finish(receipt)
