"""Sends, receives and acknowledgements over RocketMQ 5's gRPC protocol."""

import trio

import mqcluster
from faultsuite.breakages.rocketmq import GRPC_BREAKAGES
from faultsuite.checkers import groups, queues, rocketmq
from faultsuite.history import OK
from faultsuite.values import body_of, value_of
from faultsuite.workloads.gateway import GatewayWorkload
from mqcluster.gateway.rocketmq_grpc.codes import Code
from tests.gateway.rocketmq_grpc.grpc_client import grpc_at

_STEPS_PER_CONNECTION = 12
_INVISIBLE_S = 0.5


class GrpcWorkload(GatewayWorkload):
    """The consumer group has its topic's name. A producer repeats sends with the same id, at any broker."""

    name = "rocketmq-grpc"
    checkers = (queues.duplicated, queues.phantom, rocketmq.not_stored, rocketmq.never_received, groups.redelivered)
    breakages = GRPC_BREAKAGES

    async def prepare(self):
        await super().prepare()
        admin = self.cluster.client.admin
        await admin.update_group(self.name, topic=self.name, tags="*", max_retries=1_000_000, retry_delays="100ms")
        self._to_repeat = []

    def connect_to(self, broker):
        return grpc_at(self.cluster.hosts.gateway_of(broker, grpc=True), tls=self.tls)

    async def ask(self, call):
        with trio.move_on_after(self.some_timeout_s()):
            if (answer := await call).status.code in (Code.OK, Code.MESSAGE_NOT_FOUND):
                return answer
            raise mqcluster.UnknownOutcome(answer.status.message)
        raise mqcluster.UnknownOutcome("the gateway did not answer in time")

    async def run(self, clients):
        steps = [self._send_some, self._consume_some, self._consume_some]
        await self.run_with_readers(clients, [], [(0.05, self.visit, step) for step in steps])

    async def _send_some(self, remote, group):
        process = self.unique("producer")
        for _ in range(_STEPS_PER_CONNECTION):
            is_repeat = bool(self._to_repeat)
            value = self._to_repeat.pop() if is_repeat else self.unique(self.name)
            self._to_repeat.append(value)  # until it is acknowledged, and at times even then
            with self.history.attempt(self.name, process, "send", [value]) as op:
                await self.ask(remote.send(self.name, body_of(value), message_id=value))
            if op.outcome != OK or self.stopping or (not is_repeat and self.rng.random() < 0.1):
                return
            self._to_repeat.pop()
            await trio.sleep(self.rng.uniform(0, 0.1))

    async def _consume_some(self, remote, group):
        """One message in ten is left until its invisible time runs out."""
        process = self.unique("consumer")
        for _ in range(_STEPS_PER_CONNECTION):
            received = await self.ask(remote.receive(self.name, self.name, invisible_s=_INVISIBLE_S, wait_s=0.1))
            for message in received.messages:
                value, details = value_of(message.body), {"attempt": message.system_properties.delivery_attempt}
                self.history.begin(self.name, process, "deliver", [value], **details).finish()
            for message in received.messages:
                if self.stopping or self.rng.random() < 0.9:
                    value, details = value_of(message.body), {"attempt": message.system_properties.delivery_attempt}
                    with self.history.attempt(self.name, process, "ack", [value], **details):
                        await self.ask(remote.ack(message))
        await self.ask(remote.terminate())

    async def finish(self):
        await self.cluster.retry("the group to read to the end", self._catch_up)
        await super().finish()

    async def _catch_up(self):
        await self.visit(self._consume_some)
        return (await self.cluster.client.admin.group(self.name)).lag == 0
