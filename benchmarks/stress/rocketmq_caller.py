"""Just enough of RocketMQ's protocol to take the gateway to its limits."""

import itertools
import json
import struct
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from mqcluster.protocol.net.address import split_address

_LENGTHS = struct.Struct(">II")  # of all that follows the first, and of the JSON header
_IS_REPLY = 1


class Answer(NamedTuple):
    """A reply of the gateway."""

    code: int
    remark: str
    body: bytes


def header_of(code, fields, opaque=0):
    fields = {name: str(value) for name, value in fields.items()}
    return json.dumps({"code": code, "opaque": opaque, "flag": 0, "extFields": fields, "language": "JAVA"}).encode()


class Caller:
    """One connection. It ignores the gateway's own requests."""

    def __init__(self, stream):
        self._stream = stream
        self._opaques = itertools.count()
        self._received = bytearray()

    async def send(self, code, fields, body=b""):
        header = header_of(code, fields, next(self._opaques))
        await self._stream.send_all(_LENGTHS.pack(4 + len(header) + len(body), len(header)) + header + body)

    async def answer(self):
        while True:
            size_bytes, header_bytes = _LENGTHS.unpack(await self._read(_LENGTHS.size))
            header = json.loads(await self._read(header_bytes))
            body = await self._read(size_bytes - 4 - header_bytes)
            if header["flag"] & _IS_REPLY:
                return Answer(header["code"], header.get("remark") or "", body)

    async def call(self, code, fields, body=b""):
        await self.send(code, fields, body)
        return await self.answer()

    async def _read(self, size_bytes):
        while len(self._received) < size_bytes:
            if not (more := await self._stream.receive_some()):
                raise EOFError("the gateway closed the connection")
            self._received += more
        data = bytes(self._received[:size_bytes])
        del self._received[:size_bytes]
        return data


@asynccontextmanager
async def rocketmq_caller(address):
    async with await trio.open_tcp_stream(*split_address(address)) as stream:
        yield Caller(stream)
