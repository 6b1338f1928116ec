"""Ending transactions, and passing the leader's back-checks on to connected producers."""

import secrets
from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.client.message import Message, position_of
from mqcluster.client.producer.transactions import Decision, check_number
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.checked_producers import MAX_PRODUCER_GROUPS, CheckedProducers
from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.message_ext import pack_record, stamp_of
from mqcluster.gateway.rocketmq.native_client import TIMEOUT_S, NativeClient
from mqcluster.gateway.rocketmq.properties import join_properties
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.transactions import ENDED, ROLL_BACK_IF_ENDED

# By the value of commitOrRollback. Any other means that the producer does not know yet.
_DECISIONS = {8: Decision.COMMIT, 12: Decision.ROLLBACK}


@dataclass
class _PendingCheck:
    """A back-check that a producer has been sent, and has not answered."""

    native: NativeClient
    answered: trio.Event = field(default_factory=trio.Event)
    decision: Decision | None = None  # None if the producer hung up


class TransactionChecks:
    """Ends transactions, and answers a producer group's back-checks while one of its producers is connected."""

    def __init__(self) -> None:
        self._producers = CheckedProducers(self._ask)
        self._pending: dict[int, _PendingCheck] = {}

    def add_producer(self, channel: ClientChannel, native: NativeClient, group: str) -> None:
        if (key := (native, group)) in channel.on_close or channel.connection.closed:
            return
        if len(channel.on_close) >= MAX_PRODUCER_GROUPS:
            raise LimitExceeded(f"a connection can have {MAX_PRODUCER_GROUPS:,} producer groups. Use more clients.")
        self._producers.add(native, group, channel)
        channel.on_close[key] = partial(self.remove_producer, channel, native, group)

    def remove_producer(self, channel: ClientChannel, native: NativeClient, group: str) -> None:
        if channel.on_close.pop((native, group), None):
            self._producers.remove(native, group, channel)

    async def end(self, channel: ClientChannel, native: NativeClient, request: Request) -> None:
        decision = _DECISIONS.get(request.number("commitOrRollback"), Decision.UNKNOWN)
        if request.fields.get("fromTransactionCheck") == "true":
            pending = self._pending.get(request.number("tranStateTableOffset"))
            if pending is not None and pending.native is native:  # a late answer is asked for again
                pending.decision = decision
                pending.answered.set()
        else:
            transaction_id = await native.message_id(request.natural("commitLogOffset"))
            decider = native.deciders.of(native.group.name)
            if decision is Decision.UNKNOWN:
                await decider.submit(transaction_id, ENDED, 0, TIMEOUT_S)
            else:
                await decider.decide(transaction_id, decision.value, TIMEOUT_S)
        channel.respond(request)

    async def _ask(self, native: NativeClient, group: str, channel: ClientChannel, message: Message) -> Decision | None:
        # The answer repeats this number. The message's position would not do: another broker group may have it too.
        number = secrets.randbits(62)
        pending = _PendingCheck(native)
        self._pending[number] = pending
        channel.on_close[number] = pending.answered.set
        try:
            await channel.connection.wait_for_room()
            _send_check(channel, group, message, number)
            await pending.answered.wait()
        finally:
            del self._pending[number], channel.on_close[number]
        if pending.decision is Decision.ROLLBACK:
            await native.deciders.of(message.broker_group).submit(message.id, ROLL_BACK_IF_ENDED, 0, TIMEOUT_S)
            return Decision.UNKNOWN  # which changes nothing more, since this check has been counted
        return pending.decision


def _send_check(channel: ClientChannel, group: str, message: Message, number: int) -> None:
    stamp = stamp_of(message, channel.host)
    position = position_of(message)
    fields = {"tranStateTableOffset": number, "commitLogOffset": position, "topic": message.topic}
    fields |= {"msgId": stamp.unique_id, "transactionId": stamp.unique_id}
    fields["offsetMsgId"] = f"{channel.host}{position:016X}"
    # A native producer's half message does not name its group, by which a client finds the listener.
    properties = {"PGROUP": group, "TRANSACTION_CHECK_TIMES": str(check_number(message))}
    record = pack_record(message, 0, channel.host, join_properties(properties))
    channel.send_oneway(RequestCode.CHECK_TRANSACTION_STATE, fields, record)
