"""The producer's side of the back-check: answering the leader's questions about undecided transactions."""

import inspect
import logging
import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import trio

from mqcluster.client.message import Message
from mqcluster.client.producer.transactions import Deciders, Decision, TransactionInfo, read_half_batches
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol import transactions as states
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.requests.transactions import EndChecks, PollChecks
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.client")

# A checker that takes longer has answered "unknown".
_CHECK_TIMEOUT_S = 30.0
_CHECKS_AT_ONCE = 16
_REFUSED_PAUSE_S = 1.0

Checker = Callable[[Message], Awaitable[Decision] | Decision]


class _Checks:
    """Answers the checks of one broker group.

    Checks come in pages, each lent to a checker's name. Asking under a name says that its last page is answered.
    """

    def __init__(self, group: BrokerGroup, deciders: Deciders, producer_group: str, check: Checker) -> None:
        self._group = group
        self._deciders = deciders
        self._producer_group = producer_group
        self._check = check
        self._names: list[str] = []
        self._idle_names: list[str] = []
        self._page_slots = trio.Semaphore(_CHECKS_AT_ONCE)
        self._check_slots = trio.Semaphore(_CHECKS_AT_ONCE)
        self._checking: set[str] = set()

    async def run(self, nursery: trio.Nursery) -> NoReturn:
        while True:
            await self._page_slots.acquire()
            if not self._idle_names:
                self._names.append(secrets.token_hex(8))
                self._idle_names.append(self._names[-1])
            name = self._idle_names.pop()
            page, blob = await self._group.call_in_full(PollChecks(self._producer_group, name), deadline=math.inf)
            await nursery.start(self._answer_page, name, list(read_half_batches(self._group, page.rows, blob)))

    def give_back(self) -> None:
        """Let other producers have what is not answered, at once."""
        with suppress(Error):  # a closed client has lost its loans with its connection
            for name in self._names:
                deadline = trio.current_time() + _CHECK_TIMEOUT_S
                self._group.submit(Call(EndChecks(name), b"", deadline, lambda *_: None))

    async def _answer_page(self, name: str, page: list[TransactionInfo], task_status: trio.TaskStatus[None]) -> None:
        """The next page is asked for once each check of this one has begun, so a slow one holds up no other."""
        # A check can overtake the receipt of its own half message.
        beginning = set(self._deciders.beginning)
        while not beginning.isdisjoint(self._deciders.beginning):
            await self._deciders.began.wait()
        under_way = {info.id for info in page if info.id in self._deciders.open_ids or info.id in self._checking}
        async with trio.open_nursery() as nursery:
            for info in page:
                if info.id in under_way:
                    nursery.start_soon(self._answer, info, Decision.UNKNOWN)
                else:
                    try:  # checks that begin together end together, and their answers share a request
                        self._check_slots.acquire_nowait()
                    except trio.WouldBlock:
                        await self._check_slots.acquire()
                    self._checking.add(info.id)
                    nursery.start_soon(self._check_and_answer, info)
            task_status.started()
        self._idle_names.append(name)
        self._page_slots.release()

    async def _check_and_answer(self, info: TransactionInfo) -> None:
        decision = await _ask(self._check, info.message)
        self._check_slots.release()
        await self._answer(info, decision)
        self._checking.discard(info.id)

    async def _answer(self, info: TransactionInfo, decision: Decision) -> None:
        try:
            state = await self._deciders.of(self._group.name).submit(info.id, decision.value, info.checks, math.inf)
        except Error:  # the leader asks again as soon as the page is done
            await trio.sleep(_REFUSED_PAUSE_S)
        else:
            if decision is not Decision.UNKNOWN and state not in (decision.value, states.FORGOTTEN):
                name = states.STATE_NAMES[state]
                logger.error("the checker said %s of transaction %s, but it is %s", decision.name, info.id, name)


async def answer_checks(cluster: Cluster, deciders: Deciders, producer_group: str, check: Checker) -> NoReturn:
    if not callable(check):
        raise InvalidRequest(f"a checker must be a function that takes a message, not {check!r:.60}.")
    by_group: list[_Checks] = []
    try:
        async with background() as nursery:
            while True:
                cluster.check_open()
                for group in list(cluster.groups.values())[len(by_group) :]:
                    by_group.append(_Checks(group, deciders, producer_group, check))
                    nursery.start_soon(by_group[-1].run, nursery)
                await cluster.changed.wait()
    finally:
        for checks in by_group:
            checks.give_back()


async def _ask(check: Checker, message: Message) -> Decision:
    try:
        with trio.fail_after(_CHECK_TIMEOUT_S):
            decision = check(message)
            if inspect.isawaitable(decision):
                decision = await decision
        if not isinstance(decision, Decision):
            raise TypeError(f"a checker must return an mqcluster.Decision, not {decision!r:.60}")
    except Exception:
        logger.warning("the checker failed on transaction %s, which counts as unknown", message.id, exc_info=True)
        return Decision.UNKNOWN
    return decision
