"""Callers and responders on both clients. The answer to a request follows from its value."""

from contextlib import suppress
from functools import partial

import trio

import mqcluster
from faultsuite.breakages.request_reply import REPLY_BREAKAGES
from faultsuite.checkers import queues, request_reply
from faultsuite.history import OK
from faultsuite.values import body_of, value_of
from faultsuite.workloads.messages import TopicWorkload
from mqcluster.protocol.util.tasks import background

_WORK_S = 0.05


class RequestReplyWorkload(TopicWorkload):
    """A request is recorded as a `send`, which is ok if it was answered: by a result, or by the responder's error."""

    name = "request-reply"
    checkers = (
        request_reply.wrong_answer,
        request_reply.handled_wrongly,
        request_reply.not_stored,
        queues.duplicated,
        queues.phantom,
    )
    breakages = REPLY_BREAKAGES
    warm_up_operations = 30

    async def prepare(self):
        await super().prepare()
        await self.make_known(self.name)

    async def run(self, clients):
        async with background() as responding:
            for client in clients:
                responding.start_soon(self.repeat, 0.1, self._respond, client)
            async with trio.open_nursery() as calling:
                for client in (*clients, *clients):
                    calling.start_soon(self.repeat, 0.3, self._request, client, self.unique("caller"))
            for client in clients:
                await self.cluster.retry("a request to be answered", partial(self._request, client, "last caller"))

    async def _request(self, client, process):
        value = self.unique(self.name)
        with self.history.attempt(self.name, process, "send", [value]) as op:
            try:
                reply = await client.request(self.name, body_of(value), timeout=self.some_timeout_s())
                op.details["result"] = reply.decode(errors="replace")
            except mqcluster.RequestFailed as failure:
                op.details["failure"] = str(failure)
        return op.outcome == OK

    async def _respond(self, client):
        with suppress(mqcluster.Unavailable, mqcluster.UnknownOutcome):
            await client.respond(self.name, self._handle, group=self.name)

    async def _handle(self, message):
        value = value_of(message.body)
        self.history.begin(self.name, "responder", "handle", [value]).finish()
        await trio.sleep(self.rng.uniform(0, _WORK_S))
        if request_reply.fails(value):
            raise RuntimeError(request_reply.answer_to(value))
        return request_reply.answer_to(value)
