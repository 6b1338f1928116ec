"""The limits that one call can pass: the manual lists each, and its error gives the limit and what to do."""

from datetime import timedelta
from pathlib import Path

import pytest

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import KIB, MIB

MANUAL = Path(__file__).parents[3] / "docs/reference/guarantees.md"


async def subscribe(client, **options):
    async with client.subscribe("t", group="g", idle=0, **options) as subscription:
        await subscription.receive()


async def transact(client, body=b"", producer_group="p"):
    async with client.transaction("t", body, producer_group=producer_group):
        pass


# The limit as the manual has it, the end of the error, and a call that is just over.
OVER = [
    ("4 MiB", "4 MiB. Split it", lambda client: client.send("t", bytes(4 * MIB + 1))),
    ("4 MiB", "4 MiB. Split it", lambda client: transact(client, bytes(4 * MIB + 1))),
    ("32 KiB", "32 KiB. Move", lambda client: client.send("t", b"", tag="x", keys=["k" * 32 * KIB])),
    ("1 KiB", "1,024. Use a hash", lambda client: client.send("t", b"", shard_key="k" * (KIB + 1))),
    ("1 KiB", "1,024. Use a hash", lambda client: client.send("t", b"", dedup_key="k" * (KIB + 1))),
    ("100,000 messages", "100,000 messages. Split", lambda client: client.send_batch("t", [b""] * 100_001)),
    ("16 MiB", "16 MiB .* Split", lambda client: client.send_batch("t", [bytes(4 * MIB)] * 4 + [b"x"])),
    ("1 to 127", "Use 1 to 127", lambda client: client.send("t" * 128, b"")),
    ("1 to 127", "Use 1 to 127", lambda client: client.admin.update_group("g" * 128)),
    ("1 to 127", "Use 1 to 127", lambda client: subscribe(client, broadcast="m" * 128)),
    ("1 to 127", "Use 1 to 127", lambda client: transact(client, producer_group="p" * 128)),
    ("1,024", "Give 1 to 1,024", lambda client: client.admin.create_topic("u", 1025)),
    ("1,024", "Give 0 to 1,024", lambda client: client.admin.update_topic("t", 1025)),
    ("10 years", "10 years from now. Give", lambda client: client.send("t", b"", delay=timedelta(days=3654))),
    ("10 years", "10 years from now. Give", lambda client: client.admin.set_levels([timedelta(days=3654)])),
    ("1,000", "1,000 delays.* Give fewer", lambda client: client.admin.set_levels([1] * 1001)),
    ("1,000", "1,000 delays.* Give fewer", lambda client: client.admin.update_group("g", retry_delays=[1] * 1001)),
    ("1,000,000", "1,000,000. Give fewer", lambda client: client.admin.update_group("g", max_retries=1_000_001)),
    ("65,536", "must be .* 1 to 65,536", lambda client: subscribe(client, prefetch=65_537)),
    ("4,096", "must be .* 1 to 4,096", lambda client: client.consume("t", print, group="g", concurrency=4097)),
    ("4 KiB", "4,096 bytes. Shorten", lambda client: subscribe(client, tags="t" * (4 * KIB + 1))),
    ("32 deep", "32 deep. Flatten", lambda client: subscribe(client, where="NOT (" * 33 + "a = 1" + ")" * 33)),
]


async def test_a_call_that_is_over_a_limit_is_told_the_limit_and_the_remedy(client):
    table = MANUAL.read_text().partition("\n## Limits\n")[2]
    await client.admin.create_topic("t")
    for limit, error, call in OVER:
        assert limit in table
        with pytest.raises(InvalidRequest, match=error):
            await call(client)
    assert (await client.admin.topic("t")).messages == 0
