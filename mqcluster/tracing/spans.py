"""The spans, by OpenTelemetry's conventions for messaging, and the properties that carry their context."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, TracerProvider

from mqcluster.client.message import OUTBOX_PROPERTY, Message
from mqcluster.protocol.batch import make_attributes
from mqcluster.protocol.errors import InvalidRequest

MESSAGE_ID = "messaging.message.id"
QUEUE = "messaging.destination.partition.id"
MESSAGE_COUNT = "messaging.batch.message_count"

# The arguments of a send, by name.
Options = dict[str, Any]


class Spans:
    """Makes the spans of one tracer provider."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("mqcluster", tracer_provider=provider)

    @contextmanager
    def sending(self, operation: str, operation_type: str, topic: object, options: Options) -> Iterator[Span]:
        """Be in the span of a send, and put its context in the properties of `options`."""
        given = options.get("properties")
        carried = _carried_context(given if isinstance(given, Mapping) else {})
        created_in = trace.get_current_span(carried).get_span_context()
        # The relay passes on a message that was created when its row was written.
        is_relayed = created_in.is_valid and OUTBOX_PROPERTY in (given or ())
        continues = is_relayed or (created_in.is_valid and not trace.get_current_span().get_span_context().is_valid)
        with self._span(
            operation,
            operation_type,
            str(topic),
            SpanKind.CLIENT if is_relayed else SpanKind.PRODUCER,
            parent=carried if continues else context.get_current(),
            links=[Link(created_in)] if is_relayed else [],
        ) as span:
            if not is_relayed:
                add_context(options)
            yield span

    @contextmanager
    def processing(self, message: Message, group: str | None, operation: str = "process") -> Iterator[Span]:
        """Be in the span of a message's handling. It is a child of the send, and also links to the current span."""
        properties = message.all_properties
        related = (trace.get_current_span(_carried_context(properties)), trace.get_current_span())
        attributes: dict[str, Any] = {MESSAGE_ID: message.id, "messaging.mqcluster.message.attempt": message.attempt}
        if operation == "process":
            attributes[QUEUE] = str(message.queue)
            if group is not None:
                attributes["messaging.consumer.group.name"] = group
        with self._span(
            operation,
            "process",
            message.topic,
            SpanKind.CONSUMER,
            parent=propagate.extract(properties, context.get_current()),
            links=[Link(each.get_span_context()) for each in related if each.get_span_context().is_valid],
            attributes=attributes,
        ) as span:
            yield span

    @contextmanager
    def _span(
        self,
        operation: str,
        operation_type: str,
        topic: str,
        kind: SpanKind,
        *,
        parent: context.Context,
        links: list[Link],
        attributes: Mapping[str, Any] | None = None,
    ) -> Iterator[Span]:
        attributes = {
            "messaging.system": "mqcluster",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation_type,
            "messaging.destination.name": topic,
            **(attributes or {}),
        }
        token = context.attach(parent)  # which makes its baggage current too
        try:
            name = f"{operation} {topic}"
            with self._tracer.start_as_current_span(name, kind=kind, attributes=attributes, links=links) as span:
                try:
                    yield span
                except Exception as error:
                    span.set_attribute("error.type", type(error).__qualname__)
                    raise
        finally:
            context.detach(token)


def _carried_context(properties: Mapping[str, str]) -> context.Context:
    """The properties of a send have not been checked yet, and a propagator takes only text."""
    texts = {name: value for name, value in properties.items() if isinstance(value, str)}
    return propagate.extract(texts, context.Context())


def add_context(options: Options) -> None:
    """Replace any context in a send's properties with the current one.

    Properties that are wrong are left for the send to refuse. Those that leave no room go without a context.
    """
    given = options.get("properties")
    current: dict[str, str] = {}
    propagate.inject(current)
    if not current or not isinstance(given, Mapping | None):
        return
    if isinstance(options.get("keys"), Iterator):  # the check would use it up
        options["keys"] = list(options["keys"])
    stale = propagate.get_global_textmap().fields
    properties = {name: value for name, value in (given or {}).items() if name not in stale} | current
    try:
        make_attributes(options.get("tag"), options.get("keys"), options.get("shard_key"), properties)
    except InvalidRequest:
        return
    options["properties"] = properties
