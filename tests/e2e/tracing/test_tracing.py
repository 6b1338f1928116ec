"""One trace from a send to its handler, with OpenTelemetry's own SDK."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

import pytest
import sqlalchemy as sa
import trio
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from outbox.helpers import read, wait_until

import mqcluster
from mqcluster import Decision, InvalidRequest, Outgoing, aio, blocking, tracing
from mqcluster.outbox import Outbox
from mqcluster.protocol.limits import MAX_ATTRIBUTE_BYTES


class Traces:
    """A provider that keeps its spans."""

    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]

    def paths(self):
        """Return for each span the names from its trace's root down to it."""
        spans = {span.context.span_id: span for span in self._exporter.get_finished_spans()}

        def path(span):
            return span.name if span.parent is None else f"{path(spans[span.parent.span_id])} > {span.name}"

        return sorted(map(path, spans.values()))


@pytest.fixture
def traces():
    traces = Traces()
    tracing.instrument(traces.provider)
    yield traces
    tracing.uninstrument()


@pytest.fixture
def client(mqcluster_broker):
    return mqcluster_broker.client


MESSAGES_BY_OPERATION = {"send": 1, "send_batch": 2, "put": 1, "put_many": 2, "transaction": 1}
EVERY_SEND = ["web"]
for operation, messages in MESSAGES_BY_OPERATION.items():
    sent = f"web > {operation} t"
    EVERY_SEND += [sent, *[f"{sent} > process t", f"{sent} > process t > work"] * messages]
BATCH = [b"", Outgoing(b"", properties={"own": "1"})]


def test_every_send_reaches_its_handler_on_threads(client, traces):
    def handle(message):
        with traces.span("work"):
            pass

    with traces.span("web"):
        client.send("t", b"")
        client.send_batch("t", iter(BATCH))
        with client.producer() as producer:
            producer.put(topic="t", body=b"")
            producer.put_many("t", [b"", b""])
        with client.transaction("t", b"", producer_group="p"):
            pass
    client.consume("t", handle, group="g", concurrency=2, idle=0.1)
    assert traces.paths() == sorted(EVERY_SEND)


@pytest.mark.parametrize("api", [mqcluster, aio], ids=["trio", "asyncio"])
@pytest.mark.parametrize("through_lambda", [False, True])
def test_every_send_reaches_its_handler_in_tasks(api, through_lambda, client, traces):
    async def handle(message):
        await (asyncio if api is aio else trio).sleep(0.001)
        with traces.span("work"):
            pass

    async def main():
        async with api.connect() as client:
            with traces.span("web"):
                await client.send("t", b"")
                await client.send_batch("t", BATCH)
                async with client.producer() as producer:
                    await producer.put("t", b"")
                    await producer.put_many("t", [b"", b""])
                async with client.transaction("t", b"", producer_group="p"):
                    pass
            handler = (lambda message: handle(message)) if through_lambda else handle
            await client.consume("t", handler, group="g", concurrency=4, idle=0.1)

    asyncio.run(main()) if api is aio else trio.run(main)
    assert traces.paths() == sorted(EVERY_SEND)


def test_put_many_keeps_its_lists_and_a_batch_continues_their_trace(client, traces):
    with client.producer() as producer:
        lists = {"tags": ["a", None, "c"], "keys": [None, ["k"], None], "shard_keys": ["s"] * 3}
        producer.put_many("t", [b"1", b"2", b"repeat"], **lists, dedup_keys=["x", None, "x"])
    messages = []
    with client.subscribe("t", idle=0.1) as subscription:
        while batch := subscription.receive_batch():
            messages += batch.messages()
    assert [(each.body, each.tag, each.keys) for each in messages] == [(b"1", "a", []), (b"2", None, ["k"])]
    for message in messages:
        with tracing.processing(message):
            assert message.shard_key == "s"
    assert traces.paths() == ["put_many t", *["put_many t > process t"] * 2]


def test_a_trace_and_its_baggage_outlast_a_delay_a_retry_and_a_forward(mqcluster_broker, client, traces):
    def handle(message):
        if message.attempt == 1:
            raise KeyError
        client.send("next", baggage.get_baggage("tenant"), properties=message.properties)

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    receipt = client.send("t", b"", delay=3600)
    context.detach(token)
    with mqcluster_broker.skipping_delays(), ThreadPoolExecutor(1) as pool, blocking.connect() as consumer:
        pool.submit(consumer.consume, "t", handle, group="g")
        wait_until(lambda: len(traces.named("process t")) == 2)
    (forwarded,) = read(client, "next")
    with tracing.processing(forwarded):
        assert forwarded.body == b"acme"
    assert "send t > process t > send next > process next" in traces.paths()

    (sent,), (failed, done) = traces.named("send t"), traces.named("process t")
    assert (sent.kind, sent.attributes["messaging.message.id"]) == (SpanKind.PRODUCER, receipt.id)
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "KeyError")
    assert (done.kind, [link.context.span_id for link in done.links]) == (SpanKind.CONSUMER, [sent.context.span_id])
    assert dict(done.attributes) == {
        "messaging.system": "mqcluster",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "t",
        "messaging.destination.partition.id": str(receipt.queue),
        "messaging.consumer.group.name": "g",
        "messaging.message.id": receipt.id,
        "messaging.mqcluster.message.attempt": 2,
    }


@pytest.mark.mqcluster(transaction_timeout=0.1)
def test_a_responder_and_a_back_check_are_in_the_senders_trace(client, traces):
    with ThreadPoolExecutor(2) as pool, blocking.connect() as server:
        pool.submit(server.respond, "ask", lambda message: "yes", group="g")
        pool.submit(server.answer_checks, "p", lambda message: Decision.COMMIT)
        assert client.request("ask", b"").body == b"yes"
        with client.transaction("t", b"", producer_group="p") as transaction:
            transaction.defer()
        wait_until(lambda: traces.named("check t"))
    assert {"request ask > process ask", "transaction t > check t"} < set(traces.paths())


def test_the_outbox_keeps_the_trace_of_the_transaction_that_wrote_it(client, traces, tmp_path):
    engine, outbox = sa.create_engine(f"sqlite:///{tmp_path}/shop.db"), Outbox()
    outbox.create(engine)
    with traces.span("web"), engine.begin() as connection:
        outbox.add(connection, "t", b"")
    with traces.span("relay"):
        outbox.relay_once(engine, client)
    engine.dispose()
    client.consume("t", lambda message: None, group="g", idle=0.1)
    assert traces.paths() == ["relay", "web", "web > add t", "web > add t > process t", "web > add t > put t"]


def test_tracing_changes_nothing_that_is_accepted_or_refused(client, traces):
    async def not_for_threads(message):
        pass

    full = {"p": "x" * (MAX_ATTRIBUTE_BYTES - 40)}
    client.send("t", b"", keys=iter(["k"]), properties=full, shard_key="s")
    client.send("t", b"", properties={"traceparent": "nonsense"}, shard_key="s")
    first, second = read(client)
    assert (first.keys, first.properties) == (["k"], full) and second.properties["traceparent"].startswith("00-")
    for wrong in (
        lambda: client.send("t", b"", properties=["p"]),
        lambda: client.send("t", b"", properties={1: 2}),
        lambda: client.send_batch("t", b"one"),
        lambda: client.consume("t", not_for_threads, group="g"),
        lambda: client.consume("t", None, group="g"),
    ):
        with pytest.raises(InvalidRequest):
            wrong()
    for call in (lambda: client.send(body=b""), lambda: client.send("t", b"", "tag")):
        with pytest.raises(TypeError):
            call()


def test_while_it_is_off_the_methods_are_the_clients_own():
    classes = [kind for api in (mqcluster, aio, blocking) for kind in (api.Client, api.Producer)]
    before = [dict(vars(kind)) for kind in classes]
    (automatic,) = entry_points(group="opentelemetry_instrumentor", name="mqcluster")
    automatic.load()().instrument(skip_dep_check=True)
    assert [dict(vars(kind)) for kind in classes] != before
    tracing.instrument()
    tracing.uninstrument()
    assert [dict(vars(kind)) for kind in classes] == before
    program = "import sys, mqcluster.aio, mqcluster.outbox, mqcluster.django; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_worker_continues_the_trace(client, traces, tmp_path):
    (tmp_path / "billing.py").write_text("""
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
import mqcluster.tracing

mqcluster.tracing.instrument(TracerProvider())

def bill(message):
    span = trace.get_current_span()
    print(span.name, span.attributes["messaging.consumer.group.name"], span.parent.span_id, flush=True)
""")
    client.send("t", b"")
    command = [sys.executable, "-m", "mqcluster", "worker", "billing:bill", "--topic=t", "--group=g", "--idle=100ms"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"process t g {traces.named('send t')[0].context.span_id}\n", done.stderr
