"""The trio client: `connect`, and the `Client` that it gives."""

import os
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from typing import NoReturn, Unpack

import trio
from trio.lowlevel import checkpoint_if_cancelled

from mqcluster.client.admin.admin import Admin
from mqcluster.client.consumer.group_subscription import GroupSubscription
from mqcluster.client.consumer.handler_loop import Handler
from mqcluster.client.consumer.options import DEFAULT_DRAIN_S, Reading, ReadOptions, Topics, check_no_queues
from mqcluster.client.consumer.subscription import Subscription
from mqcluster.client.producer.back_check import Checker, answer_checks
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES
from mqcluster.client.producer.producer import Producer, open_producer
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import (
    Body,
    Outgoing,
    QueueChoice,
    Record,
    SendOptions,
    as_half,
    as_request,
    make_record,
    make_whole_batch,
    read_options,
)
from mqcluster.client.producer.request_reply import Reply, ReplyMailbox, Responder, answer_request
from mqcluster.client.producer.sender import Sender
from mqcluster.client.producer.transactions import Deciders, Transaction
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.routes import Routes
from mqcluster.protocol.auth.credentials import Credentials, CredentialsPath, load_credentials
from mqcluster.protocol.batch import make_attributes
from mqcluster.protocol.errors import Conflict, InvalidRequest
from mqcluster.protocol.limits import check_name, text_size
from mqcluster.protocol.net.address import DEFAULT_ADDRESS, parse_servers
from mqcluster.protocol.requests.produce import CancelMessage
from mqcluster.protocol.util.tasks import sheltered
from mqcluster.protocol.util.times import DEFAULT_TIMEOUT_S, Duration, to_seconds


class Client:
    """A connection to a cluster, for any number of tasks. It finds each group's leader and follows it."""

    def __init__(self, cluster: Cluster, timeout_s: float) -> None:
        self._cluster = cluster
        self._timeout_s = timeout_s
        self._routes = Routes(cluster)
        self._sender = Sender(cluster, self._routes, cluster.nursery)
        self._deciders = Deciders(cluster, self._sender)
        self._mailboxes: dict[str, ReplyMailbox] = {}
        self.admin = Admin(cluster, self._deciders, timeout_s)

    def _close(self) -> None:
        self._sender.close("client")
        self._deciders.close()
        self._cluster.close()

    def _seconds(self, timeout: Duration | None) -> float:
        return self._timeout_s if timeout is None else to_seconds("timeout", timeout)

    async def send(
        self,
        topic: str,
        body: Body,
        *,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[SendOptions],
    ) -> Receipt:
        """Store one message on a majority of brokers. Sends that tasks make together share a request.

        Raises `Refused` if it is not stored, and `UnknownOutcome` if it may be. So may a cancelled one.
        """
        await checkpoint_if_cancelled()
        batch = None
        # The common cases join an open batch here, without the calls that the general way needs.
        if timeout is None and not options and type(body) is bytes:
            if shard_key is not None or tag is not None or keys is not None:
                labels = make_attributes(tag, keys, shard_key, None)
                (_, keys, _, _), _ = labels  # an iterator of keys has been used up, so go on with the copy
                batch = self._sender.join_labelled(topic, body, labels, self._timeout_s)
            elif (open_batch := self._sender.unkeyed_batches.get(topic)) is not None:
                size_bytes = len(body) + MESSAGE_COST_BYTES
                if len(open_batch.bodies) < open_batch.limit and open_batch.request.takes(
                    body, size_bytes, self._timeout_s
                ):
                    open_batch.request.room_bytes -= size_bytes
                    open_batch.bodies.append(body)
                    batch = open_batch
        if batch is None:
            record = make_record(body, tag, keys, shard_key, options)
            batch, index = await self._sender.add(topic, record, self._seconds(timeout))
        else:
            index = len(batch.bodies) - 1
        await batch.finished.wait()
        return batch.receipt(index)

    async def _store(self, topic: str, record: Record, timeout_s: float) -> Receipt:
        await checkpoint_if_cancelled()
        batch, index = await self._sender.add(topic, record, timeout_s)
        await batch.finished.wait()
        return batch.receipt(index)

    async def send_batch(
        self,
        topic: str,
        bodies: Iterable[Body | Outgoing],
        *,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[SendOptions],
    ) -> list[Receipt]:
        """Store messages next to each other in one queue: all of them, or none."""
        properties, place, dedup_key, rule = read_options(**options)
        contents = make_whole_batch(bodies, tag, keys, shard_key, properties)
        await trio.lowlevel.checkpoint()
        if not contents.bodies:
            return []
        batch = await self._sender.add_whole(
            topic, contents, QueueChoice(place, shard_key, dedup_key), rule, self._seconds(timeout)
        )
        await batch.finished.wait()
        return [batch.receipt(index) for index in range(batch.count or 1)]

    def producer(self, *, timeout: Duration | None = None) -> AbstractAsyncContextManager[Producer]:
        """Open a pipelined producer. Leaving the block waits for every acknowledgement, or raises."""
        return open_producer(self._cluster, self._routes, self._seconds(timeout))

    async def cancel(self, message_id: str, *, timeout: Duration | None = None) -> None:
        """Cancel a delayed message. If this returns, it is never delivered. If it is too late, raises `Conflict`."""
        text_size("a message id", message_id)
        deadline = trio.current_time() + self._seconds(timeout)
        group = await self._cluster.group_of(message_id, deadline)
        await group.call(CancelMessage(message_id[:100]), deadline=deadline)

    def transaction(
        self,
        topic: str,
        body: Body,
        *,
        producer_group: str,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[SendOptions],
    ) -> Transaction:
        """Store a half message on entering the block. A clean exit commits; an exception leaves it undecided."""
        record = as_half(make_record(body, tag, keys, shard_key, options), producer_group)
        timeout_s = self._seconds(timeout)
        return Transaction(self._deciders, partial(self._store, topic, record, timeout_s), timeout_s)

    async def answer_checks(self, producer_group: str, check: Checker) -> NoReturn:
        """Answer the back-check for a producer group until cancelled. `check(message)` returns a `Decision`."""
        check_name("producer group", producer_group)
        await answer_checks(self._cluster, self._deciders, producer_group, check)

    async def request(
        self,
        topic: str,
        body: Body,
        *,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        shard_key: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[SendOptions],
    ) -> Reply:
        """Send a request and return the reply. Raises `RequestFailed` with the responder's error."""
        record = make_record(body, tag, keys, shard_key, options)
        timeout_s = self._seconds(timeout)
        deadline = trio.current_time() + timeout_s
        name, queue = await self._sender.choose(topic, record, deadline)
        if (mailbox := self._mailboxes.get(name)) is None:
            user = self._cluster.credentials.current().claim.user
            mailbox = self._mailboxes[name] = ReplyMailbox(self._cluster.group(name), user)
        if not mailbox.started:
            await mailbox.start(deadline)
            timeout_s = max(0.0, deadline - trio.current_time())
        with mailbox.expect(deadline) as expected:
            receipt = await self._store(topic, as_request(record, expected.label, (name, queue)), timeout_s)
            if receipt.duplicate:
                raise Conflict(
                    f"this dedup_key was used for the request {receipt.id}, so this one was not stored and would get "
                    "no reply. Give each request its own key."
                )
            return await expected.wait(topic, deadline)

    @asynccontextmanager
    async def subscribe(
        self,
        topic: Topics,
        *,
        group: str | None = None,
        queues: Collection[int] | None = None,
        **options: Unpack[ReadOptions],
    ) -> AsyncIterator[Subscription]:
        """Read a topic, waiting for it if it does not exist yet. Without a `group` nothing is remembered.

        Leaving the block commits what was acknowledged.
        """
        reading = Reading(self._cluster, topic, self._timeout_s, **options)
        if group is None:
            async with aclosing(await reading.open_reader(queues)) as subscription:
                yield subscription
        else:
            check_no_queues(queues)
            async with (
                reading.joined(reading.membership(group)) as membership,
                aclosing(GroupSubscription(membership, reading.timeout_s)) as shared,
            ):
                yield shared

    async def consume(
        self,
        topic: Topics,
        handler: Handler,
        *,
        group: str,
        concurrency: int = 1,
        drain_timeout: Duration | None = None,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Call `handler(message)` for a group's messages. Returning acknowledges one, and raising retries it.

        On cancellation or SIGTERM, running handlers get `drain_timeout` to finish, and their work is committed.
        By default that is 10 s after a cancellation, and as long as they take after SIGTERM.
        """
        reading = Reading(self._cluster, topic, self._timeout_s, **options)
        await reading.consume(reading.membership(group), handler, concurrency, drain_timeout)

    async def respond(
        self,
        topic: Topics,
        handler: Responder,
        *,
        group: str,
        concurrency: int = 16,
        drain_timeout: Duration = DEFAULT_DRAIN_S,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Answer requests with what `handler(message)` returns or raises. Expired requests are skipped."""
        reading = Reading(self._cluster, topic, self._timeout_s, **options)
        await reading.consume(
            reading.membership(group), partial(answer_request, self._cluster, handler), concurrency, drain_timeout
        )


@asynccontextmanager
async def open_client(
    addresses: Sequence[str], credentials: Credentials, timeout_s: float, *, wait: bool, compress: bool = False
) -> AsyncIterator[Client]:
    # The connections outlive a cancellation of the block, so that a producer in it can still flush.
    async with sheltered() as nursery:
        cluster = Cluster(addresses, credentials, nursery, compress=compress)
        client = Client(cluster, timeout_s)
        try:
            if wait:
                await cluster.wait_until_connected(trio.current_time() + timeout_s)
            yield client
        finally:
            client._close()


def connect(
    servers: str | Iterable[str] | None = None,
    *,
    credentials: CredentialsPath = None,
    timeout: Duration = DEFAULT_TIMEOUT_S,
    compress: bool = False,
) -> AbstractAsyncContextManager[Client]:
    """Connect to any brokers or name servers of a cluster: by default MQCLUSTER_SERVERS, or else 127.0.0.1:9400.

    `timeout` is the default for each call, failovers included. With `compress`, the bodies of each batch are sent
    and stored with Zstandard, unless they are delayed, are in a transaction, or do not shrink.
    """
    if servers is None:
        servers = os.environ.get("MQCLUSTER_SERVERS") or DEFAULT_ADDRESS
    addresses = [str(server) for server in parse_servers(servers)]
    if not addresses:
        raise InvalidRequest(f"no servers were given. Give HOST:PORT, such as {DEFAULT_ADDRESS}.")
    return open_client(
        addresses, load_credentials(credentials), to_seconds("timeout", timeout), wait=True, compress=compress
    )
