"""Which queue a shard key belongs to."""

from mqcluster.protocol.codec import checksum


def queue_for_key(key: str, queues: int) -> int:
    """Pick a queue by CRC32C of the key's UTF-8. Stored order depends on it, so it never changes."""
    return checksum(key.encode()) % queues
