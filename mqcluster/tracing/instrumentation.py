"""Turning tracing on and off. It replaces the clients' public methods, so that they need no check of their own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Unpack

from opentelemetry.trace import TracerProvider

import mqcluster
from mqcluster import aio, blocking
from mqcluster.client.message import Message
from mqcluster.client.producer.chunks import ManyOptions, as_puts
from mqcluster.client.producer.records import Body
from mqcluster.relaying import rows
from mqcluster.tracing import wrappers
from mqcluster.tracing.spans import MESSAGE_COUNT, Options, Spans
from mqcluster.tracing.wrappers import Around, Method

_undo = ExitStack()
_spans: Spans | None = None  # set while tracing is on


def instrument(tracer_provider: TracerProvider | None = None) -> None:
    """Trace every client in this process, by default with the global provider. Call it before `consume`."""
    global _spans
    uninstrument()
    spans = _spans = Spans(tracer_provider)
    send = partial(wrappers.around_send, spans)
    client_methods: dict[str, Around] = {
        "send": partial(send, "send", "send"),
        "request": partial(send, "request", "send"),
        "send_batch": partial(wrappers.around_send_batch, spans),
        "consume": partial(wrappers.around_consume, spans),
        "respond": partial(wrappers.around_consume, spans),
        "answer_checks": partial(wrappers.around_answer_checks, spans),
    }
    for api in (mqcluster, aio, blocking):
        is_async = api is not blocking
        _replace(api.Producer, "put_many", _put_each(spans, api.Producer.put, is_async=is_async))
        _wrap(api.Producer, "put", partial(send, "put", "create"), is_async=is_async)
        for name, around in client_methods.items():
            _wrap(api.Client, name, around, is_async=is_async)
    # The other two APIs call this one, on the program's own thread.
    _wrap(mqcluster.Client, "transaction", partial(send, "transaction", "create"), is_async=False)
    _replace(rows, "around_new_row", partial(spans.sending, "add", "create"))


def uninstrument() -> None:
    """Stop tracing. A `consume` that is running goes on as it began."""
    global _spans
    _spans = None
    _undo.close()


def processing(message: Message, *, group: str | None = None) -> AbstractContextManager[object]:
    """Continue a message's trace for the block. `consume` does this by itself, so it is for `subscribe`."""
    return nullcontext() if _spans is None else _spans.processing(message, group)


class Instrumentor:
    """What `opentelemetry-instrument` finds, to turn tracing on in a program that does not."""

    def instrument(self, tracer_provider: TracerProvider | None = None, **_: object) -> None:
        instrument(tracer_provider)


def _replace(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _wrap(owner: type, name: str, around: Around, *, is_async: bool) -> None:
    _replace(owner, name, wrappers.wrapped(getattr(owner, name), around, is_async=is_async))


def _put_each(spans: Spans, put: Method, *, is_async: bool) -> Method:
    """Make a `put_many` that gives each message the context of one span. The usual one sends no properties."""

    @contextmanager
    def shared_options(topic: str, bodies: Sequence[Body]) -> Iterator[Options]:
        options: Options = {}
        with spans.sending("put_many", "create", topic, options) as span:
            span.set_attribute(MESSAGE_COUNT, len(bodies))
            yield options

    def put_many(self: object, topic: str, bodies: Sequence[Body], **lists: Unpack[ManyOptions]) -> Any:
        pending = None
        puts = as_puts(bodies, lists)
        with shared_options(topic, bodies) as options:
            for arguments in puts:
                pending = put(self, topic, **arguments, **options)
        return pending

    async def put_many_async(self: object, topic: str, bodies: Sequence[Body], **lists: Unpack[ManyOptions]) -> Any:
        pending = None
        puts = as_puts(bodies, lists)
        with shared_options(topic, bodies) as options:
            for arguments in puts:
                pending = await put(self, topic, **arguments, **options)
        return pending

    return put_many_async if is_async else put_many
