"""The requests that decide transactions, check back on them and list them."""

from functools import partial

from mqcluster.cluster.server.connection_context import DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.transactions import (
    DecideTransactions,
    EndChecks,
    HalfBatchHeader,
    ListTransactions,
    PollChecks,
)
from mqcluster.scheduler.leader.back_check import BackCheck


class TransactionHandlers:
    """Passes these requests on to the scheduler. A checker is known by its connection and its name."""

    def __init__(self, back_check: BackCheck, hooks: DisconnectHooks) -> None:
        self._back_check = back_check
        self._hooks = hooks

    @handles(DecideTransactions)
    async def decide(self, request: DecideTransactions, exchange: Exchange) -> Rows[int]:
        return Rows(tuple(await self._back_check.decide(request.verdicts)))

    @handles(PollChecks)
    async def poll_checks(self, request: PollChecks, exchange: Exchange) -> Rows[HalfBatchHeader]:
        check_name("producer group", request.producer_group)
        check_name("checker", request.checker)
        connection = exchange.connection
        checker = (connection, request.checker)
        self._hooks.add(connection, (self, request.checker), partial(self._back_check.end_leases, checker))
        self._back_check.end_leases(checker)  # it asks again only when it has answered all that it was given
        allowed = partial(connection.may, Right.PRODUCE)
        await self._back_check.wait_for_due(request.producer_group, allowed)
        async with connection.reading:
            headers, exchange.reply_blob = await self._back_check.lease_due(request.producer_group, allowed, checker)
        return Rows(tuple(headers))

    @handles(EndChecks)
    async def end_checks(self, request: EndChecks, exchange: Exchange) -> Done:
        self._hooks.remove(exchange.connection, (self, request.checker))
        self._back_check.end_leases((exchange.connection, request.checker))
        return Done()

    @handles(ListTransactions)
    async def list_transactions(self, request: ListTransactions, exchange: Exchange) -> Rows[HalfBatchHeader]:
        allowed = partial(exchange.connection.may, Right.ADMIN)
        async with exchange.connection.reading:
            headers, exchange.reply_blob = await self._back_check.list_open(request.from_id, allowed)
        return Rows(tuple(headers))
