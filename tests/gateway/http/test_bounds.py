"""What one caller of the HTTP port can make a broker hold or do."""

import h2.connection
import h2.events
import trio
from support import PATIENCE_S

from mqcluster.client.admin.admin import Admin
from mqcluster.gateway.http.server import MAX_REQUESTS_AT_WORK
from mqcluster.protocol.limits import MIB


async def test_a_list_of_large_messages_reads_only_a_few(client, site, monkeypatch):
    for _ in range(40):
        await client.send("orders", b"x" * MIB, keys=["k"])
    read = []
    look_up = Admin._look_up

    async def counted_look_up(*arguments):
        page, found = await look_up(*arguments)
        read.append(len(found))
        return page, found

    monkeypatch.setattr(Admin, "_look_up", counted_look_up)
    found = (await site.api("find?topic=orders&key=k")).json
    assert (bool(found["next"]), len(found["rows"])) == (True, sum(read))
    assert sum(read) < 30


async def test_a_connection_has_few_requests_at_work_over_http_2(broker, site, monkeypatch):
    monkeypatch.setattr(broker._broker.service.statistics, "recent", trio.sleep_forever)
    caller = h2.connection.H2Connection()
    caller.initiate_connection()
    headers = [(":method", "GET"), (":scheme", "http"), (":authority", "localhost"), (":path", "/metrics")]
    for stream_id in range(1, 2 * (MAX_REQUESTS_AT_WORK + 4), 2):
        caller.send_headers(stream_id, headers, end_stream=True)
    async with await trio.open_tcp_stream(site.url.hostname, site.url.port) as stream:
        statuses = []
        await stream.send_all(caller.data_to_send())
        with trio.fail_after(PATIENCE_S):
            while len(statuses) < 4:
                events = caller.receive_data(await stream.receive_some())
                replies = [e for e in events if isinstance(e, h2.events.ResponseReceived)]
                statuses += [dict(reply.headers)[b":status"] for reply in replies]
    assert set(statuses) == {b"429"}


async def test_a_body_that_no_route_reads_does_not_hold_its_connection(site):
    head = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with await trio.open_tcp_stream(site.url.hostname, site.url.port) as stream:
        await stream.send_all(head + b"1\r\nx\r\n" * 100)
        with trio.fail_after(PATIENCE_S):
            assert b"".join([data async for data in stream]).startswith(b"HTTP/1.1 200")
