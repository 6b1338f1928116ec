"""TLS under a `Connection`.

OpenSSL works on memory here, not on the socket, where it would make a system call or two for each
record of 16 KiB. Its handshake advances as bytes arrive, and what is written meanwhile waits for its end.
"""

import functools
import logging
import socket
import ssl
from contextlib import suppress
from itertools import repeat
from typing import Any

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import AccessDenied, ProtocolError, pack_error
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.net.connection import MAX_READ_BYTES, Connection
from mqcluster.protocol.net.frames import PREAMBLE, frame_prefix
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.platforms import IS_LINUX

logger = logging.getLogger("mqcluster.access")

_WARN_BEFORE_DAYS = 30
_DAY_S = 86_400
_RECORD_BYTES = 16 * KIB
_SEALED_BYTES = _RECORD_BYTES + 5 + 256  # the most that TLS 1.3 allows a record on the wire
# OpenSSL's buffers never shrink, so this much at a time is also what a connection may keep.
_PIECE_BYTES = 256 * KIB


class TlsConnection(Connection):
    """A connection that encrypts what it writes and decrypts what it reads."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, host: str | None = None) -> None:
        """The side that dialled gives the `host` that the certificate must name."""
        super().__init__(sock)
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._host = host
        self._heard = False  # whether any bytes have come
        self._awaited_bytes = 1
        self._held: list[Buffer] | None = []  # None once the handshake is over
        if host is not None:
            self._shake_hands()

    def arrived_bytes(self) -> int:
        """While the reader is to be woken only for much of a frame, the pieces that have come are in the kernel."""
        waiting_bytes = 0
        if self._awaited_bytes > 1:
            with suppress(OSError):  # there are none, or the reader will meet the end of the connection
                waiting_bytes = len(self._sock.recv(self._awaited_bytes, socket.MSG_PEEK))
        return super().arrived_bytes() + waiting_bytes

    def write(self, data: Buffer) -> None:
        if self._held is not None:
            self._held.append(data)
        elif len(data) > _PIECE_BYTES:
            view = memoryview(data)
            for start in range(0, len(view), _PIECE_BYTES):
                self.write(view[start : start + _PIECE_BYTES])
        elif data and not self.closed:
            self._encrypt(data)
            super().write(self._outgoing.read())

    def _write_pair(self, prefix: bytes, blob: Buffer) -> None:
        """The prefix goes out with the blob's first piece, and not in a system call and a wake-up of its own."""
        if self._held is None:
            self._encrypt(prefix)
        else:
            self.write(prefix)
        self.write(blob)

    def _encrypt(self, data: Buffer) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError as error:
            self._fail(error)

    def _read_size(self) -> int:
        return MAX_READ_BYTES if self.decoder.missing_bytes else super()._read_size()

    def _take(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self._take_piece(view[start : start + _PIECE_BYTES])
        if self._host is None and IS_LINUX and not self.closed:
            self._await_the_rest()

    def _await_the_rest(self) -> None:
        """Be woken once for a large frame, and not for each piece. OpenSSL may already hold a part of one record.

        Linux also wakes a reader whose buffer or window is full, and one whose connection has ended.
        """
        awaited_bytes = max(1, min(self.decoder.missing_bytes - _SEALED_BYTES, MAX_READ_BYTES))
        if awaited_bytes != self._awaited_bytes:
            self._awaited_bytes = awaited_bytes
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, awaited_bytes)

    def _take_piece(self, data: Buffer) -> None:
        incoming = self._incoming
        read = self._tls.read
        decoder = self.decoder
        incoming.write(data)
        if self._held is not None:
            self._check_start(data)
            self._shake_hands()
        try:
            while incoming.pending and not self.closed:
                # Whole records that cannot end the frame are read in one loop in C.
                if (records := (min(incoming.pending, decoder.missing_bytes) - 1) // _SEALED_BYTES) > 0:
                    decoder.feed_inside(map(read, repeat(_RECORD_BYTES, records)))
                if plain := read(_RECORD_BYTES):
                    decoder.feed(plain)
                else:
                    self.close("the other side closed the connection")
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._fail(error)

    def _fail(self, error: ssl.SSLError) -> None:
        self.abnormal = True
        self.close(f"TLS failed: {_reason(error)}")

    def _check_start(self, data: Buffer) -> None:
        """Refuse, by name, a side whose first byte shows that it does not use TLS."""
        heard = self._heard
        self._heard = True
        if heard or data[:1] != PREAMBLE[:1]:
            return
        if self._host is not None:
            raise AccessDenied(
                "the server has no TLS. Start it with --credentials, or call it on loopback without credentials."
            )
        refusal = AccessDenied(
            "the server takes only TLS. Give a user's file with --credentials or MQCLUSTER_CREDENTIALS."
        )
        super().write(PREAMBLE + frame_prefix((0, pack_error(refusal), None), 0))
        raise refusal

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return
        except ssl.SSLCertVerificationError as error:
            raise AccessDenied(
                f"the server's certificate was refused: {error.verify_message.rstrip('.')}. Check the address, and "
                "that the credentials are this cluster's. To add a host or more time, run: mqcluster access renew"
            ) from None
        except ssl.SSLError as error:
            raise ProtocolError(
                f"the TLS handshake failed: {_reason(error)}. Check the address and the credentials."
            ) from None
        finally:
            super().write(self._outgoing.read())
        if self._host is not None:
            _check_expiry(self._host, self._tls.getpeercert())
        held = self._held or ()
        self._held = None
        self.write(b"".join(held))


def _check_expiry(host: str, certificate: Any) -> None:
    days = int(ssl.cert_time_to_seconds(certificate["notAfter"]) - current_clock().wall()) // _DAY_S
    if days < _WARN_BEFORE_DAYS:
        _warn_once(host, days + 1)


@functools.lru_cache(maxsize=256)
def _warn_once(host: str, days: int) -> None:
    logger.warning("the certificate of %s expires within %d days. Run: mqcluster access renew", host, days)


def _reason(error: ssl.SSLError) -> str:
    return (error.reason or "no reason given").replace("_", " ").lower()
