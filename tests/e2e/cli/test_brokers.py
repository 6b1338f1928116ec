"""The slow tests that go with tests/cli/test_brokers.py."""

import json
from collections import defaultdict


def test_each_line_is_stored_once_and_in_order_through_kills(shell):
    group = shell.group(3)
    lines = [b'{"n": %d, "customer": "c%d"}\n' % (n, n * n % 101) for n in range(40_000)]
    leader = shell.leader()
    producer = shell.start("produce", "orders", "--shard-key-field", "customer")
    producer.stdin.write(b"".join(lines[:20_000]))
    group.kill(leader)
    shell.finish(producer, stdin=b"".join(lines[20_000:]))
    group.start(leader)
    group.kill(*group.addresses)
    for address in group.addresses:
        group.start(address)
    sent, received = defaultdict(list), defaultdict(list)
    for line in lines:
        sent[json.loads(line)["customer"]].append(line.decode().strip())
    for record in shell.records("orders"):
        received[record["shard_key"]].append(record["body"])
    assert received == sent
