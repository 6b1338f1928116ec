"""Recognising what a client sends a second time, because the first answer did not reach it.

The brokers do the remembering, so a repeat is known at any gateway of the broker group, and to any later leader.
"""

from hashlib import blake2b

from mqcluster.gateway.rocketmq.send_request import SendRequest

_DIGEST_BYTES = 16


def dedup_key_of(message: SendRequest) -> str:
    """Return the deduplication key of a send whose properties include its producer's id for it.

    The id alone would not do: it stays on a message object that a program fills anew, or receives and sends on. The
    queue and the time are left out, since a client chooses them for each try.
    """
    properties = "\x02".join(sorted(message.properties.split("\x02")))  # Go lists them in a new order each time
    digest = blake2b(f"{message.flag} {len(properties)} {properties}".encode(), digest_size=_DIGEST_BYTES)
    digest.update(message.body)
    return digest.hexdigest()


def batch_dedup_key(packed_messages: bytes) -> str:
    """Return the deduplication key of a batch that has its producer's ids. A client packs it once for all its tries."""
    return blake2b(packed_messages, digest_size=_DIGEST_BYTES).hexdigest()


def send_back_token(position: str, body: bytes) -> str:
    """Return what stands for one attempt at a message. Each retry has a position of its own."""
    digest = blake2b(f"{len(position)} {position}".encode(), digest_size=_DIGEST_BYTES)
    digest.update(body)
    return digest.hexdigest()
