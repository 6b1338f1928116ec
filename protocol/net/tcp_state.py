"""Asking the kernel whether the host at the other end of a connection still answers, whatever its program does."""

import socket
import struct

# From Linux's `struct tcp_info`: tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv.
_TCP_INFO = struct.Struct("2xBB52xI")
_UNANSWERED_MS = 2000


def host_answers(sock: socket.socket) -> bool:
    """False means that bytes have gone unacknowledged for seconds, so the caller must have sent some.

    A host whose program reads nothing still answers: it acknowledges the probes of its full window. Only Linux tells.
    """
    if not hasattr(socket, "TCP_INFO"):
        return True
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:
        return False
    retransmits, unanswered_probes, last_ack_ms = _TCP_INFO.unpack(info)
    return bool(last_ack_ms < _UNANSWERED_MS or (not retransmits and unanswered_probes < 2))
