"""Sends, pulls, commits and send-backs over RocketMQ's protocol."""

import math
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

import mqcluster
from faultsuite.breakages.rocketmq import GATEWAY_BREAKAGES
from faultsuite.checkers import queues, rocketmq
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.history import OK, UNKNOWN, Placed
from faultsuite.values import body_of, key_options, queue_name, value_of
from faultsuite.workloads.gateway import GatewayWorkload
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.rocketmq_groups import retry_topic
from tests.gateway.rocketmq.remoting import batch_of, records, send_fields

_LONGEST_MS = 1000
_HORIZON_S = 5
_STEPS_PER_CONNECTION = 12
_REPEATED_THOUGH_ANSWERED = 0.1  # the share of sends whose answer is taken to have come too late


class _Send(NamedTuple):
    """What stays the same in each try of a send."""

    values: list
    code: int
    properties: dict
    body: bytes
    details: dict


class RocketMqWorkload(GatewayWorkload):
    """The consumer group has its topic's name."""

    name = "rocketmq"
    checkers = (
        *queues.QUEUE_CHECKERS,
        *(rocketmq.released, rocketmq.resent, rocketmq.never_pulled, rocketmq.sent_back),
        *LOOK_UP_CHECKERS,
    )
    breakages = GATEWAY_BREAKAGES

    async def prepare(self):
        await super().prepare()
        await self.make_known(self.name)
        admin = self.cluster.client.admin
        self._group_ids = {status.name: status.id for status in await admin.status()}
        self._to_repeat = defaultdict(list)  # by broker group

    async def run(self, clients):
        steps = [self._send_some, self._send_some, self._consume_some]
        await self.run_with_readers(clients, [], [(0.05, self.visit, step) for step in steps])

    # Producers

    async def _send_some(self, remote, group):
        """Like a client, it repeats the sends whose answers it missed, at another gateway and to another queue."""
        process = self.unique("producer")
        to_repeat = self._to_repeat[group]
        for _ in range(_STEPS_PER_CONNECTION):
            if self.stopping:
                return
            kind, send = ("resend", to_repeat.pop()) if to_repeat else ("send", self._new_send())
            outcome = UNKNOWN  # if the connection ends first
            try:
                outcome = await self._send(remote, group, process, kind, send)
            finally:
                if outcome == UNKNOWN or (outcome == OK and self.rng.random() < _REPEATED_THOUGH_ANSWERED):
                    to_repeat.append(send)
            if outcome != OK:
                return
            await trio.sleep(self.rng.uniform(0, 0.1))

    def _new_send(self):
        values = [self.unique(self.name) for _ in range(self.rng.choice([1, 1, 1, 4]))]
        properties = {"UNIQ_KEY": values[0].encode().hex()}
        if len(values) > 1:
            body = batch_of(*map(body_of, values), properties=properties)
            return _Send(values, RequestCode.SEND_BATCH_MESSAGE, {}, body, {})
        if details := key_options(values[0]):
            properties["KEYS"] = " ".join(details["keys"])
        if self.rng.random() < 0.5:
            now_ms = math.floor(time.time() * 1000)
            delay_ms = self.rng.randint(1, _LONGEST_MS)
            rules = [("TIMER_DELAY_MS", delay_ms, delay_ms), ("TIMER_DELIVER_MS", now_ms + delay_ms, delay_ms)]
            rule, properties[rule], delay_ms = self.rng.choice([*rules, ("DELAY", 1, 0)])
            details |= {"rule": rule, "not_before_ms": now_ms + delay_ms}
        return _Send(values, RequestCode.SEND_MESSAGE_V2, properties, body_of(values[0]), details)

    async def _send(self, remote, group, process, kind, send):
        fields = send_fields(self.name, send.properties, e=self.rng.randrange(self.queue_counts[group]))
        with self.history.attempt(self.name, process, kind, send.values, **send.details) as op:
            receipt = (await self.ask(remote.call(send.code, fields, send.body))).fields
            queue = queue_name(group, receipt["queueId"])
            offset = int(receipt["queueOffset"])
            ids = [format_id(self._group_ids[group], int(each[-16:], 16)) for each in receipt["msgId"].split(",")]
            if "rule" in send.details:
                op.details |= {"queue": queue, "id": ids[0]}
            else:
                op.placed = [Placed(value, queue, offset + n, ids[n]) for n, value in enumerate(send.values)]
        return op.outcome

    # The consumer

    async def _consume_some(self, remote, group):
        """Read each queue from the group's offset to its end, and commit that."""
        await self.ask(remote.join(self.unique("member"), self.name, self.name))
        for topic, queue in [*((self.name, n) for n in range(self.queue_counts[group])), (retry_topic(self.name), 0)]:
            place = {"consumerGroup": self.name, "topic": topic, "queueId": queue}
            process = self.unique("puller")
            offset = int(
                (await self.ask(remote.call(RequestCode.QUERY_CONSUMER_OFFSET, place))).fields.get("offset", 0)
            )
            while (answer := await self.ask(remote.pull(self.name, topic, offset, queueId=queue))).code in (
                ResponseCode.SUCCESS,
                ResponseCode.PULL_OFFSET_MOVED,
            ):
                await self._handle(remote, group, process, topic, records(answer.body))
                offset = int(answer.fields["nextBeginOffset"])
                await self.ask(remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, place | {"commitOffset": offset}))
        await trio.sleep(0 if self.stopping else self.rng.uniform(0, 0.4))
        return True

    async def _handle(self, remote, group, process, topic, pulled):
        values = [value_of(record.body) for record in pulled]
        if topic != self.name:
            self.history.begin(self.name, process, "retried", values, offsets=[r.offset for r in pulled]).finish()
            return
        op = self.history.begin(self.name, process, "read", start="committed", may_skip=self.cluster.truncates_log)
        for value, record in zip(values, pulled, strict=True):
            message_id = format_id(self._group_ids[group], record.position)
            op.placed.append(Placed(value, queue_name(group, record.queue), record.offset, message_id))
        op.finish()
        for message, record in zip(op.placed, pulled, strict=True):
            is_failed = self.rng.random() < 0.05 and not self.stopping
            for _ in range(self.rng.choice([1, 2]) if is_failed else 0):
                with self.history.attempt(self.name, process, "send-back", [message.value], id=message.id):
                    await self.ask(remote.send_back(self.name, record, 1, topic=self.name))

    async def finish(self):
        await self.cluster.retry("the timers and retries that are due", self._audit)
        for group in self.cluster.groups:
            await self.cluster.retry("the group to read to the end", partial(self.visit, self._consume_some, group))
        await super().finish()

    async def _audit(self):
        """Tell whether all that has not been pulled is in its queue, or else is due long after the run."""
        ops = self.history.of(self.name)
        put_off = []
        pulled = {message.value for _, message in queues.seen(ops)}
        retried = {value for op in ops if op.kind == "retried" for value in op.values}
        for op in ops:
            if (
                op.outcome == OK
                and "id" in op.details
                and op.values[0] not in (retried if op.kind == "send-back" else pulled)
            ):
                with suppress(mqcluster.NotFound):  # which the checkers report
                    trace = await self.cluster.client.admin.show_message(op.details["id"])
                    dues = [trace.message.due_at] if trace.message.offset < 0 else [g.retry_at for g in trace.groups]
                    if any(due and due.timestamp() < time.time() + _HORIZON_S for due in dues):
                        return False
                    put_off += op.values * any(dues)
        self.history.begin(self.name, "suite", "audit", put_off).finish()
        return True
