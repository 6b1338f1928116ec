"""What takes the place of each public method while tracing is on.

Each wrapper is a context manager that may change the call's arguments, so one serves all three APIs.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from mqcluster.client.consumer.handler_loop import BulkHandler
from mqcluster.client.message import Message
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Body, Outgoing
from mqcluster.tracing.spans import MESSAGE_COUNT, MESSAGE_ID, QUEUE, Options, Spans, add_context

Method = Callable[..., Any]


@dataclass
class Call:
    """One call of a public method."""

    arguments: Options  # by name, with the positional ones
    result: Any = None


Around = Callable[[Call], AbstractContextManager[None]]


def wrapped(method: Method, around: Around, *, is_async: bool) -> Method:
    """Return a method that runs `method` inside `around`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def by_name(positional: tuple[Any, ...], named: Options) -> Options:
        if {*names[len(positional) :]} != named.keys() & names or len(positional) > len(names):
            inspect.signature(method).bind(None, *positional, **named)  # raises the TypeError
        return dict(zip(names, positional, strict=False), **named)

    @wraps(method)
    def traced(self: object, /, *positional: Any, **named: Any) -> Any:
        call = Call(by_name(positional, named))
        with around(call):
            call.result = method(self, **call.arguments)
        return call.result

    @wraps(method)
    async def traced_async(self: object, /, *positional: Any, **named: Any) -> Any:
        call = Call(by_name(positional, named))
        with around(call):
            call.result = await method(self, **call.arguments)
        return call.result

    return traced_async if is_async else traced


@contextmanager
def around_send(spans: Spans, operation: str, operation_type: str, call: Call) -> Iterator[None]:
    with spans.sending(operation, operation_type, call.arguments["topic"], call.arguments) as span:
        yield
        if isinstance(call.result, Receipt):
            span.set_attributes({MESSAGE_ID: call.result.id, QUEUE: str(call.result.queue)})


@contextmanager
def around_send_batch(spans: Spans, call: Call) -> Iterator[None]:
    arguments = call.arguments
    with spans.sending("send_batch", "send", arguments["topic"], arguments) as span:
        if isinstance(bodies := arguments["bodies"], Iterable) and not isinstance(bodies, Body | Outgoing):
            # Lazily, since the batch's limits must stop an endless iterator. Another thread may run it.
            context = copy_context()
            arguments["bodies"] = (context.run(_with_own_context, arguments, body) for body in bodies)
        yield
        span.set_attribute(MESSAGE_COUNT, len(call.result))


def _with_own_context(shared: Options, message: Body | Outgoing) -> Body | Outgoing:
    """A message's own properties replace its batch's, which have the context."""
    if not isinstance(message, Outgoing) or message.properties is None:
        return message
    options = shared | {name: value for name, value in message._asdict().items() if value is not None}
    add_context(options)
    return message._replace(keys=options.get("keys"), properties=options["properties"])


@contextmanager
def around_consume(spans: Spans, call: Call) -> Iterator[None]:
    if not isinstance(call.arguments["handler"], BulkHandler):  # that is a worker's, whose processes make the spans
        processing = partial(spans.processing, group=call.arguments.get("group"))
        call.arguments["handler"] = traced_handler(call.arguments["handler"], processing)
    yield


@contextmanager
def around_answer_checks(spans: Spans, call: Call) -> Iterator[None]:
    checking = partial(spans.processing, group=None, operation="check")
    call.arguments["check"] = traced_handler(call.arguments["check"], checking)
    yield


def traced_handler(handler: Method, in_span: Callable[[Message], AbstractContextManager[object]]) -> Method:
    """Return a handler of the same kind, so that a client refuses it if it would have refused `handler`."""

    async def traced_async(message: Message) -> Any:
        with in_span(message):
            return await handler(message)

    def traced(message: Message) -> Any:
        with ExitStack() as stack:
            stack.enter_context(in_span(message))
            result = handler(message)
            # A plain function may return what the client is to await, as a lambda does.
            return _finish(stack.pop_all(), result) if inspect.isawaitable(result) else result

    if not callable(handler):
        return handler
    return traced_async if inspect.iscoroutinefunction(handler) else traced


async def _finish(span: ExitStack, result: Awaitable[Any]) -> Any:
    with span:
        return await result
