"""Frames that are handled by callback, with epoll and without."""

import contextvars
import select
import socket
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mqcluster.protocol.errors import ConnectionLost
from mqcluster.protocol.net.connection import Connection, open_connection


@pytest.fixture(autouse=True, params=["epoll", "no epoll"])
def system(request, monkeypatch):
    if request.param == "no epoll":
        monkeypatch.setattr("mqcluster.protocol.net.poller.select", object())
    elif not hasattr(select, "epoll"):
        pytest.skip("this system has no epoll")


@asynccontextmanager
async def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    with trio.fail_after(30):
        async with open_connection(Connection(near)) as writer, open_connection(Connection(far)) as reader:
            yield writer, reader


def collecting(connection, heads, until=None):
    def handle():
        while until not in heads and (frame := connection.next_frame()):
            heads.append(frame[0])
        return until not in heads

    return handle


async def test_nothing_is_read_between_a_pause_and_the_next_call():
    heads = []
    async with connected() as (writer, reader):
        writer.send((1,))
        await reader.handle_frames(collecting(reader, heads, until=(1,)))
        arrived_bytes = reader.arrived_bytes()
        writer.send((2,))
        await wait_all_tasks_blocked(0.02)
        assert reader.arrived_bytes() == arrived_bytes
        await reader.handle_frames(collecting(reader, heads, until=(2,)))
    assert heads == [(1,), (2,)]


async def test_a_failure_ends_only_its_own_reader():
    async def fail_on_a_frame(reader):
        with pytest.raises(ZeroDivisionError):
            await reader.handle_frames(lambda: reader.next_frame() is None or 1 / 0)
        good_writer.send((2,))

    heads = []
    async with connected() as (bad_writer, bad), connected() as (good_writer, good), trio.open_nursery() as nursery:
        nursery.start_soon(fail_on_a_frame, bad)
        bad_writer.send((1,))
        await good.handle_frames(collecting(good, heads, until=(2,)))
    assert heads == [(2,)]


async def test_frames_before_the_end_are_handled_and_then_the_end_is_raised():
    heads = []
    async with connected() as (writer, reader):
        writer.send((1,))
        writer.close("done")
        with pytest.raises(ConnectionLost):
            await reader.handle_frames(collecting(reader, heads))
    assert heads == [(1,)]


async def test_closing_wakes_the_reader_even_while_a_second_handle_keeps_the_socket_open():
    async def close_soon():
        await wait_all_tasks_blocked()
        with reader.hold_open():
            reader.close("enough")
            writer.send((1,))
            await wait_all_tasks_blocked(0.02)  # which never ends if the poller still has the socket

    async with connected() as (writer, reader), trio.open_nursery() as nursery:
        nursery.start_soon(close_soon)
        with pytest.raises(ConnectionLost, match="enough"):
            await reader.handle_frames(lambda: True)


async def test_a_cancelled_reader_is_not_called_again():
    heads = []
    async with connected() as (writer, reader):
        with trio.move_on_after(0.01):
            await reader.handle_frames(collecting(reader, heads))
        writer.send((1,))
        assert (await reader.receive())[0] == (1,)
    assert heads == []


async def test_the_callback_has_the_context_of_its_task():
    owner = contextvars.ContextVar("owner")
    owner.set("mine")
    seen = []
    async with connected() as (writer, reader):
        writer.send((1,))
        await reader.handle_frames(lambda: seen.append(owner.get(None)) or reader.next_frame() is None)
    assert len(seen) > 1 and set(seen) == {"mine"}


async def test_readers_that_end_together_all_return_though_few_are_woken_at_once(monkeypatch):
    async def read_one(reader):
        await reader.handle_frames(collecting(reader, heads := [], until=(1,)))
        returned.append(heads)

    monkeypatch.setattr("mqcluster.protocol.net.poller._WOKEN_AT_ONCE", 1)
    returned = []
    async with connected() as first, connected() as second, connected() as third, trio.open_nursery() as nursery:
        for _, reader in (first, second, third):
            nursery.start_soon(read_one, reader)
        await wait_all_tasks_blocked(0.02)
        for writer, _ in (first, second, third):
            writer.send((1,))
    assert returned == [[(1,)]] * 3
