"""A quorum write with no protocol: a leader and two followers, loopback TCP, and fdatasync."""

import multiprocessing
import os
import select
import socket
import time
from contextlib import ExitStack, suppress

from benchmarks.bench import bodies_for, expect, percentiles_ms
from mqcluster.storage.segments import SEGMENT_BYTES

_BODY_BYTES = 100


def _connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def _serve(path, upstream, followers):
    """Pass each body on, sync it, wait for one follower if there are any, and answer with a byte."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.posix_fallocate(fd, 0, SEGMENT_BYTES)
    acks = dict.fromkeys(followers, 0)
    written = 0
    with suppress(ConnectionError):
        # A follower that has fallen behind catches up with one sync.
        while data := upstream.recv(65536):
            for follower in followers:
                follower.sendall(data)
            os.write(fd, data)
            os.fdatasync(fd)
            answered = written // _BODY_BYTES
            written = written + len(data)
            while followers and max(acks.values()) < written // _BODY_BYTES:
                for follower in select.select(followers, [], [])[0]:
                    acks[follower] += len(follower.recv(65536))
            upstream.sendall(b"+" * (written // _BODY_BYTES - answered))


def write(bench):
    with bench.scratch() as root, ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in _connected_pair()] for _ in range(3)]
        (client, leader), (to_first, first), (to_second, second) = pairs
        for number, links in enumerate([(leader, [to_first, to_second]), (first, []), (second, [])]):
            process = multiprocessing.get_context("fork").Process(target=_serve, args=(root / str(number), *links))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        client.settimeout(30)
        times_s = []
        for body in bodies_for(_BODY_BYTES, bench.seconds(1)):
            start = time.perf_counter()
            client.sendall(body)
            expect("the answer", client.recv(1), b"+")
            times_s.append(time.perf_counter() - start)
    return percentiles_ms(times_s)
