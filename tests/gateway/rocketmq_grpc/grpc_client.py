"""A small client of RocketMQ's gRPC protocol, which can also send what the real ones would not."""

import hmac
import struct
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio
from h2 import events
from h2.connection import H2Connection
from h2.exceptions import H2Error
from support import PATIENCE_S

from mqcluster.gateway.rocketmq_grpc.shapes import from_ms, shapes
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.util.tasks import Signal, background

_DATE = "20300131T090000Z"


def framed(message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", 0, len(data)) + data


def named(name):
    return shapes.Resource(name=name)


def outgoing(topic, body, properties=(), **system):
    system.setdefault("message_id", uuid.uuid4().hex)
    pairs = [shapes.Pair(key=key, value=value) for key, value in dict(properties).items()]
    return shapes.Message(
        topic=named(topic), body=body, user_properties=pairs, system_properties=shapes.SystemProperties(**system)
    )


class Stream:
    """One call, and the messages that have come on it."""

    def __init__(self, client, stream_id):
        self.client, self.id = client, stream_id
        self.data, self.ended = b"", False

    async def write(self, data, *, end=False):
        """It stops early if the server has answered."""
        h2 = self.client.h2
        while data and not self.ended:
            if (room := min(h2.local_flow_control_window(self.id), h2.max_outbound_frame_size)) == 0:
                await self.client.changed.wait()
                continue
            h2.send_data(self.id, data[:room])
            data = data[room:]
            await self.client.flush()
        if end and not self.ended:
            h2.end_stream(self.id)
        await self.client.flush()

    async def read(self, shape):
        """Return the next message, or None at the end."""
        with trio.fail_after(PATIENCE_S):
            while len(self.data) < 5 or len(self.data) < (end := 5 + int.from_bytes(self.data[1:5])):
                if self.ended:
                    return None
                await self.client.changed.wait()
        message, self.data = self.data[5:end], self.data[end:]
        return shape.FromString(message)

    async def cancel(self):
        self.client.h2.reset_stream(self.id)
        await self.client.flush()


class GrpcClient:
    """One connection. `keys` is a user's name and secret."""

    def __init__(self, socket_stream, keys):
        self.h2, self.keys, self.client_id = H2Connection(), keys, "first"
        self.changed, self.closed = Signal(), trio.Event()
        self.socket_stream, self._sending, self._streams = socket_stream, trio.Lock(), {}
        self.h2.initiate_connection()

    async def flush(self):
        async with self._sending:
            if data := self.h2.data_to_send():
                with trio.CancelScope(shield=True, deadline=trio.current_time() + PATIENCE_S):
                    await self.socket_stream.send_all(data)

    async def read_forever(self):
        try:
            async for data in self.socket_stream:
                for event in self.h2.receive_data(data):
                    if isinstance(event, events.DataReceived):
                        self._streams[event.stream_id].data += event.data
                        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    elif isinstance(event, events.StreamEnded | events.StreamReset):
                        self._streams[event.stream_id].ended = True
                self.changed.fire()
                await self.flush()
        except (trio.BrokenResourceError, H2Error):
            pass
        self.closed.set()

    def open(self, method, **more_headers):
        path = f"/apache.rocketmq.v2.MessagingService/{method}"
        headers = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": path, "x-mq-date-time": _DATE}
        headers["x-mq-client-id"] = self.client_id
        if self.keys:
            user, secret = self.keys
            signature = hmac.digest(secret.encode(), _DATE.encode(), "sha1").hex().upper()
            headers["authorization"] = (
                f"MQv2-HMAC-SHA1 Credential={user}, SignedHeaders=x-mq-date-time, Signature={signature}"
            )
        stream = Stream(self, self.h2.get_next_available_stream_id())
        self._streams[stream.id] = stream
        self.h2.send_headers(stream.id, list((headers | more_headers).items()))
        return stream

    async def call(self, method, request=b"", shape=shapes.StatusResponse):
        stream = self.open(method)
        await stream.write(framed(request), end=True)
        return await stream.read(shape)

    async def send(self, topic, body, properties=(), **system):
        request = shapes.SendMessageRequest(messages=[outgoing(topic, body, properties, **system)])
        return await self.call("SendMessage", request, shapes.SendMessageResponse)

    async def start_receive(self, group, topic, *, invisible_s=600, wait_s=0.2, batch_size=16, **more):
        request = shapes.ReceiveMessageRequest(
            group=named(group),
            message_queue=shapes.MessageQueue(topic=named(topic)),
            batch_size=batch_size,
            invisible_duration=from_ms(round(invisible_s * 1000)),
            long_polling_timeout=from_ms(round(wait_s * 1000)),
            **more,
        )
        stream = self.open("ReceiveMessage")
        await stream.write(framed(request), end=True)
        return stream

    async def receive(self, group, topic, **options):
        stream = await self.start_receive(group, topic, **options)
        answer = SimpleNamespace(status=(await stream.read(shapes.ReceiveMessageResponse)).status, messages=[])
        while (response := await stream.read(shapes.ReceiveMessageResponse)) is not None:
            if response.HasField("message"):
                answer.messages.append(response.message)
        return answer

    async def ack(self, message):
        entry = shapes.AckMessageEntry(receipt_handle=message.system_properties.receipt_handle)
        return await self.call("AckMessage", shapes.AckMessageRequest(entries=[entry]))

    async def start_telemetry(self, *topics):
        """Open a client's stream, as a producer of these topics."""
        stream = self.open("Telemetry")
        settings = shapes.Settings(publishing=shapes.Publishing(topics=list(map(named, topics))))
        await stream.write(framed(shapes.TelemetryCommand(settings=settings)))
        await stream.read(shapes.TelemetryCommand)
        return stream

    async def terminate(self):
        return await self.call("NotifyClientTermination")


@asynccontextmanager
async def grpc_at(address, keys=None, tls=None):
    host, port = split_address(address)
    stream = await trio.open_tcp_stream(host, port)
    try:
        async with background() as nursery:
            client = GrpcClient(trio.SSLStream(stream, tls, server_hostname=host) if tls else stream, keys)
            nursery.start_soon(client.read_forever)
            yield client
    finally:
        stream.socket.close()
