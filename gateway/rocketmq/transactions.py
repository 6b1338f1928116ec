"""Ending transactions, and passing the leader's back-checks on to connected producers."""

import secrets
from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.client.message import Message, position_of
from mqcluster.client.producer.back_check import answer_checks
from mqcluster.client.producer.transactions import Decision
from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Ask
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.properties import join_properties
from mqcluster.gateway.rocketmq.records import pack_record, stamp_of
from mqcluster.gateway.rocketmq.upstream import TIMEOUT_S, Upstream
from mqcluster.protocol.errors import Error, LimitExceeded
from mqcluster.protocol.transactions import ENDED, ROLL_BACK_IF_ENDED

MAX_PRODUCER_GROUPS = 1024

_DECISIONS = {8: Decision.COMMIT, 12: Decision.ROLLBACK}


@dataclass
class _Producers:
    callers: list[Caller] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


@dataclass
class _Question:
    upstream: Upstream
    answered: trio.Event = field(default_factory=trio.Event)
    decision: Decision | None = None  # None if the producer hung up


class Checks:
    """The gateway answers checks for a producer group while one of its producers is connected."""

    def __init__(self) -> None:
        self._producers: dict[tuple[Upstream, str], _Producers] = {}
        self._questions: dict[int, _Question] = {}

    def add_producer(self, caller: Caller, upstream: Upstream, group: str) -> None:
        if (key := (upstream, group)) in caller.on_close or caller.connection.closed:
            return
        if len(caller.on_close) >= MAX_PRODUCER_GROUPS:
            raise LimitExceeded(f"a connection can have {MAX_PRODUCER_GROUPS:,} producer groups. Use more clients.")
        if key not in self._producers:
            self._producers[key] = _Producers()
            upstream.nursery.start_soon(self._answer_checks, upstream, group, self._producers[key])
        self._producers[key].callers.append(caller)
        caller.on_close[key] = partial(self.remove_producer, caller, upstream, group)

    def remove_producer(self, caller: Caller, upstream: Upstream, group: str) -> None:
        if caller.on_close.pop(key := (upstream, group), None):
            self._producers[key].callers.remove(caller)
            if not self._producers[key].callers:
                self._producers.pop(key).scope.cancel()

    async def end(self, caller: Caller, upstream: Upstream, request: Request) -> None:
        decision = _DECISIONS.get(request.number("commitOrRollback"), Decision.UNKNOWN)
        if request.fields.get("fromTransactionCheck") == "true":
            question = self._questions.get(request.number("tranStateTableOffset"))
            if question is not None and question.upstream is upstream:  # a late answer is asked for again
                question.decision = decision
                question.answered.set()
        else:
            transaction_id = await upstream.message_id(request.natural("commitLogOffset"))
            decider = upstream.deciders.of(upstream.group.name)
            if decision is Decision.UNKNOWN:
                await decider.submit(transaction_id, ENDED, 0, TIMEOUT_S)
            else:
                await decider.decide(transaction_id, decision.value, TIMEOUT_S)
        caller.answer(request)

    async def _answer_checks(self, upstream: Upstream, group: str, producers: _Producers) -> None:
        with producers.scope:
            while True:
                try:
                    check = partial(self._check, upstream, group, producers.callers)
                    await answer_checks(upstream.cluster, upstream.deciders, group, check)
                except* Error:  # the user may be given the right later
                    await trio.sleep(TIMEOUT_S)

    async def _check(self, upstream: Upstream, group: str, callers: list[Caller], message: Message) -> Decision:
        """Ask the producers in turn, until one answers before it hangs up."""
        while True:
            await trio.lowlevel.checkpoint()
            callers.append(caller := callers.pop(0))
            # The answer repeats this number, which tells it from that for another broker group's position.
            number, question = secrets.randbits(62), _Question(upstream)
            self._questions[number], caller.on_close[number] = question, question.answered.set
            try:
                await caller.connection.wait_for_room()
                _ask(caller, group, message, number)
                await question.answered.wait()
            finally:
                del self._questions[number], caller.on_close[number]
            if question.decision is Decision.ROLLBACK:
                decider = upstream.deciders.of(message.broker_group)
                await decider.submit(message.id, ROLL_BACK_IF_ENDED, 0, TIMEOUT_S)
                return Decision.UNKNOWN  # which changes nothing more, since this check has been counted
            if question.decision is not None:
                return question.decision


def _ask(caller: Caller, group: str, message: Message, number: int) -> None:
    stamp, position = stamp_of(message, caller.host), position_of(message)
    fields = {"tranStateTableOffset": number, "commitLogOffset": position, "topic": message.topic}
    fields |= {"msgId": stamp.unique_id, "transactionId": stamp.unique_id}
    fields["offsetMsgId"] = f"{caller.host}{position:016X}"
    # A native producer's half message does not name its group, by which a client finds the listener.
    record = pack_record(message, 0, caller.host, join_properties({"PGROUP": group}))
    caller.tell(Ask.CHECK_TRANSACTION, fields, record)
