"""Speaking RocketMQ's protocol, each connection to any broker's gateway."""

from contextlib import asynccontextmanager, suppress

import trio

import mqcluster
from faultsuite.workloads.messages import TopicWorkload
from mqcluster.gateway.rocketmq.codes import ResponseCode
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.util.tasks import background
from tests.gateway.rocketmq.remoting import remote_at

_ANSWERS = (
    ResponseCode.SUCCESS,
    ResponseCode.PULL_NOT_FOUND,
    ResponseCode.PULL_RETRY_IMMEDIATELY,
    ResponseCode.PULL_OFFSET_MOVED,
    ResponseCode.QUERY_NOT_FOUND,
)


class GatewayWorkload(TopicWorkload):
    """A workload whose clients are RocketMQ's. It takes its steps with `visit`, each on a connection of its own."""

    needs_gateways = True
    resizable = False

    async def prepare(self):
        await super().prepare()
        self.tls = load_credentials(self.cluster.hosts.client_credentials).current().tls
        topic = await self.cluster.client.admin.topic(self.name)
        self.queue_counts = {share.broker_group: share.read_queues for share in topic.shares}

    def connect_to(self, broker):
        return remote_at(self.cluster.hosts.gateway_of(broker), tls=self.tls)

    @asynccontextmanager
    async def _connected(self, group):
        """The block ends quietly if the connection does, or if a request fails. That one stays unknown."""
        async with self.connect_to(self.rng.choice(group.members)) as remote, background() as nursery:

            async def end_with_it():
                await remote.closed.wait()
                nursery.cancel_scope.cancel()

            nursery.start_soon(end_with_it)
            yield remote

    async def visit(self, step, group=None):
        """Take a step on a new connection, and return its result if the gateway answered throughout."""
        group = group or self.rng.choice(self.cluster.groups)
        with suppress(OSError, trio.BrokenResourceError, mqcluster.Refused, mqcluster.UnknownOutcome):
            async with self._connected(group) as remote:
                return await step(remote, group.name)
        return None

    async def ask(self, call):
        with trio.move_on_after(self.some_timeout_s()):
            if (answer := await call).code in _ANSWERS:
                return answer
            is_refusal = answer.code in (ResponseCode.SERVICE_NOT_AVAILABLE, ResponseCode.MESSAGE_ILLEGAL)
            raise (mqcluster.Unavailable if is_refusal else mqcluster.UnknownOutcome)(answer.remark)
        raise mqcluster.UnknownOutcome("the gateway did not answer in time")
