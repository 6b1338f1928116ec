"""One process of the shop: a till that sends orders one at a time, or a consumer group that times them.

It is run as a script, with any version of mqcluster. The rivals' drivers use the same `Till` and `Tally`.
"""

import json
import math
import random
import struct
import sys
import threading
import time
import uuid

TILLS = 16
GROUPS = ("billing", "shipping")
_CUSTOMERS = 3000
_BODY_BYTES = 100
_BODY = struct.Struct("<Bd")  # the kind of message, and a monotonic time or a count
_GREETING, _ORDER, _CLOSING = range(3)


def _message(kind, number):
    """Return a body, a shard key and a deduplication key."""
    body = _BODY.pack(kind, number).ljust(_BODY_BYTES)
    return body, f"customer-{random.randrange(_CUSTOMERS)}", uuid.uuid4().hex


class Till:
    """The messages of one sender: a greeting that makes its connection, orders, and then their count."""

    def __init__(self, start_at, seconds):
        self.count = 0
        self._start_at = start_at
        self._end_at = start_at + seconds

    @staticmethod
    def greeting():
        return _message(_GREETING, 0)

    def seconds_to_start(self):
        if (wait_s := self._start_at - time.monotonic()) < 0:
            raise RuntimeError("a till was not ready at the start")
        return wait_s

    def orders(self):
        while (now := time.monotonic()) < self._end_at or not self.count:
            self.count += 1
            yield _message(_ORDER, now)
        yield _message(_CLOSING, self.count)


class Tally:
    """What one group has handled."""

    def __init__(self):
        self.greetings = 0
        self._waits_s = []
        self._counts = []
        self._last_at = 0

    def handle(self, body):
        kind, number = _BODY.unpack_from(body)
        if kind == _ORDER:
            self._last_at = time.monotonic()
            self._waits_s.append(self._last_at - number)
        elif kind == _CLOSING:
            self._counts.append(number)
        else:
            self.greetings += 1

    @property
    def is_complete(self):
        return len(self._counts) == TILLS and len(self._waits_s) >= sum(self._counts)

    def report(self):
        """Return how many orders were handled, when the last one was, and the p99 of their waits in seconds."""
        return [len(self._waits_s), self._last_at, sorted(self._waits_s)[math.ceil(len(self._waits_s) * 0.99) - 1]]


def shop_figures(start_at, till_reports, group_reports):
    """The time runs until both groups have handled the last order. The p99 is that of the slower group."""
    count = sum(sent for (sent,) in till_reports)
    handled, last_ats, p99s_s = zip(*group_reports, strict=True)
    if set(handled) != {count}:
        raise RuntimeError(f"{count} orders were sent, and the groups handled {handled}")
    return {"rate": count / (max(last_ats) - start_at), "p99": max(p99s_s) * 1000}


def _till(client, topic):
    def send(body, key, order_id):
        client.send(topic, body, shard_key=key, dedup_key=order_id)

    send(*Till.greeting())
    print([], flush=True)
    till = Till(*json.loads(input()))
    time.sleep(till.seconds_to_start())
    for order in till.orders():
        send(*order)
    return [till.count]


def _group(client, topic, group):
    tally = Tally()

    def read():
        with client.subscribe(topic, group=group) as messages:
            for message in messages:
                tally.handle(message.body)
                message.ack()
                if tally.is_complete:
                    return

    reader = threading.Thread(target=read)
    reader.start()
    while tally.greetings < TILLS and reader.is_alive():
        time.sleep(0.01)
    print([], flush=True)
    reader.join()
    return tally.report()


def main(servers, topic, group=None):
    """Print `[]` when it is ready, and its report at the end. A till reads its start and length in between."""
    from mqcluster import blocking  # which the rivals' drivers have no use for

    with blocking.connect(servers) as client:
        print(_till(client, topic) if group is None else _group(client, topic, group), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
