"""What the supervisor and a worker process say to each other: notices over a socket, and progress in shared memory.

A process has a *slot* for each handler that it may run at once. A *loan* gives a slot one message, or several while
jobs are quick. A success needs no notice of its own, since the progress shows it.
"""

import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from mqcluster.cli.worker.lent_messages import LentBatch
from mqcluster.client.message import Nack

READ_BYTES = 256 * 1024
_LENGTH = struct.Struct("<I")
_NUMBER_BYTES = 8


class ProcessSettings(NamedTuple):
    """What a worker process is started with."""

    handler: str
    group: str
    hooks: tuple[str, ...]
    concurrency: int
    on_trio: bool
    servers: tuple[str, ...]
    timeout: float
    log_level: str
    log_format: str


class _Notice(msgspec.Struct, tag=True, array_like=True):
    """What either side sends."""


class Loan(_Notice):
    """Messages for a slot to handle in turn. One that it has not started in time is the supervisor's again."""

    slot: int
    batches: list[LentBatch]
    start_first_by: float  # by the monotonic clock, which all processes share
    start_others_by: float


class Ready(_Notice):
    """The process has loaded the handler."""

    pid: int


class Settled(_Notice):
    """A handler has failed, or has itself acknowledged, retried or rejected its message."""

    slot: int
    number: int  # its place in the loan
    nack: Nack | None


class Returned(_Notice):
    """A slot has done all that it will with its loan."""

    slot: int
    busy_s: float


class Unfit(_Notice):
    """The process cannot work. Another would do no better, unless the cause is an outage."""

    reason: str
    is_misuse: bool = False
    is_outage: bool = False


Notice = Loan | Ready | Settled | Returned | Unfit
_DECODER: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def pack_notice(notice: Notice) -> bytes:
    data = msgspec.msgpack.encode(notice)
    return _LENGTH.pack(len(data)) + data


class NoticeReader:
    """Cuts a stream of bytes into notices."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[Notice]:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            notice = _DECODER.decode(unread[_LENGTH.size : end])
            del unread[:end]
            yield notice


class Progress:
    """How far each slot has come. The supervisor can read it whatever the process is doing, and after its death.

    A slot counts two steps for each message: one before it looks at the clock to see whether it may start, and one when
    it has finished. So once a loan's time to start is over, the steps tell which messages can never start.
    """

    def __init__(self, file_descriptor: int, slots: int) -> None:
        memory = memoryview(mmap.mmap(file_descriptor, self.size_bytes(slots)))
        numbers_bytes = slots * _NUMBER_BYTES
        self.steps = memory[:numbers_bytes].cast("q")
        self.started_at = memory[numbers_bytes:-1].cast("d")  # of the message that is running
        self._wants_to_stop = memory[-1:]

    @staticmethod
    def size_bytes(slots: int) -> int:
        return 2 * slots * _NUMBER_BYTES + 1

    @property
    def wants_to_stop(self) -> bool:
        """Whether the process was sent SIGTERM. A signal handler could not safely send a notice."""
        return bool(self._wants_to_stop[0])

    def ask_to_stop(self) -> None:
        self._wants_to_stop[0] = True
