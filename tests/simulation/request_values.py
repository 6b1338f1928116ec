"""Requests made from their declarations: likely ones, which get past the checks, and ones with a field at an edge.

A request is built as the nested lists that cross the wire. A *path* is the indexes that lead to one value in them.
"""

import math
from functools import cache

from msgspec import inspect

from mqcluster.protocol.batch import Columns, pack_payload
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.limits import MAX_FILTER_BYTES, MAX_KEY_BYTES, MAX_QUEUES
from mqcluster.protocol.requests.produce import Send
from mqcluster.protocol.requests.request_reply import SendReply
from mqcluster.protocol.requests.rocketmq import SendBack
from mqcluster.protocol.requests.schedules import AddSchedule

type_info = cache(inspect.type_info)

_WIDTHS = (8, 16, 32, 63, 64)  # in bits. CBOR carries no wider number
_INTEGERS = (-(2**63), -1, 0, 1, MAX_QUEUES, MAX_QUEUES + 1, *(2**bits - less for bits in _WIDTHS for less in (1, 0)))
_FLOATS = (-math.inf, -1.0, 0.0, 5e-324, 1e308, math.inf, math.nan)
_TEXTS = (
    *("", "\0", "*", "é" * 127, "%RETRY%x", "%RETRY%billing", "%DLQ%java"),
    *("x" * length for length in (120, 127, MAX_KEY_BYTES, MAX_FILTER_BYTES + 1)),
)
_LONG_LIST = 300


class Situation:
    """Values that fit each other and a broker's state, by the names that fields have in requests."""

    def __init__(self, rng, machine, producer_id, message_ids, group_id, subscription):
        self._rng = rng
        self._values = values = {
            "address": rng.choice(("b0", "b1", "127.0.0.1:1")),
            "after": "",
            "bounds": (0, rng.randint(1, 3)),
            "broadcast": "",
            "filter_kind": EVERYTHING[0],
            "filter_text": rng.choice(("*", "*", "red")),
            "group_id": group_id,
            "group": "billing",
            "key": "k",
            "limit": 10,
            "credit": 10,
            "cron": "",
            "tz": "",
            "every_ms": 60_000,
            "member_id": "m",
            "name_contains": "",
            "shares": (("default", rng.randint(1, 4)),),
            "state": rng.choice((0, 0, 0, 1, 2)),
            "token": f"{rng.getrandbits(32)}",
            "topic": "orders",
            "version": rng.randint(1, 4),
            "wait_s": rng.choice((0.0, 0.1)),
        }
        values["kind"] = values["filter_kind"]
        values["text"] = values["filter_text"]
        self._note_subscription(machine, subscription)
        self._choose_send(machine, producer_id)
        position = rng.choice(message_ids)
        values |= {"id": position, "transaction_id": position, "message_id": position}
        self._message_id = format_id(group_id, position)

    def _note_subscription(self, machine, subscription):
        rng = self._rng
        if subscription is not None:
            queue = rng.randrange(min(subscription.queues, 2) or 1)
            ownership = machine.consumer_groups.offsets.ownership(subscription, queue)
            entry = machine.consumer_groups.roster.find(subscription.id, "m")
            self._values |= {
                "broadcast": subscription.broadcast,
                "epoch": ownership.epoch,
                "group": subscription.group,
                "member_id": "m",
                "session": 0 if entry is None else entry.session,
                "queue": queue,
                "queues": subscription.queues,
                "stream": 2 * queue + (rng.random() < 0.2),
                "subscription_id": subscription.id,
                "topic": subscription.topic,
                "topic_id": subscription.topic_id,
            }

    def _choose_send(self, machine, producer_id):
        rng = self._rng
        count = rng.choice((1, 1, 3))
        dues = [rng.choice((0, 500, 86_400_000, -1, 2**64 - 1)) for _ in range(count)] if rng.random() < 0.15 else None
        columns = Columns(["red"] * count, [("k",)] * count, None, [{"a": "1"}] * count, dues)
        columns_bytes, self._payload = pack_payload([b"body"] * count, columns)
        sequence = machine.producers.get(producer_id).last_sequence + 1 if producer_id else 1
        self._values |= {
            "columns_bytes": columns_bytes,
            "crc": checksum(self._payload),
            "floor": sequence,
            "messages": count,
            "producer_id": producer_id,
            "sequence": sequence,
            "size_bytes": len(self._payload),
        }
        if dues:
            self._values |= {"delay_ms": None, "time_ms": None}

    def likely(self, kind, name=""):
        """Return a value of a declared type, for a field with this name."""
        rng = self._rng
        match kind:
            case inspect.UnionType():
                return self.likely(rng.choice(kind.types), name)
            case inspect.NoneType():
                return None
            case inspect.StrType() if name == "message_id":
                return self._message_id
            case inspect.StrType():
                return self._known(name, str, "name")
            case inspect.IntType():
                return self._known(name, int | None, rng.choice((0, 1, 1, 2)) or int(kind.gt is not None))
            case inspect.FloatType():
                return self._known(name, float, 1.0)
            case inspect.BoolType():
                return rng.random() < 0.5
            case inspect.BytesType():
                return b""
            case inspect.NamedTupleType() | inspect.StructType():
                return [*_tag_of(kind), *(self.likely(field.type, field.name) for field in kind.fields)]
            case inspect.TupleType():
                return [self.likely(item) for item in kind.item_types]
            case inspect.VarTupleType():
                return self._known(name, tuple, None) or [self.likely(kind.item_type)]
        raise TypeError(f"no values are known for {kind}")

    def _known(self, name, wanted_type, default):
        value = self._values.get(name, default)
        return value if isinstance(value, wanted_type) else default

    def blob_for(self, request):
        if isinstance(request, Send):
            return self._payload * len(request.batches)
        if isinstance(request, AddSchedule):
            return self._recurring_payload(request.columns_bytes)
        return self._payload if isinstance(request, SendBack | SendReply) else b""

    def _recurring_payload(self, columns_bytes):
        """Return one message whose columns have the size that the request gives, if there is such a one."""
        payloads = (pack_payload([b"body"], Columns(["t" * length])) for length in range(64))
        return next((each.data for each in payloads if each.columns_bytes == columns_bytes), self._payload)

    def edges(self, kind, value, name="", path=()):
        """Yield each path in a value, with each value at an edge of the type that is declared there."""
        match kind:
            case inspect.UnionType():
                for member in kind.types:
                    other = self.likely(member, name)
                    yield path, other
                    for inner_path, edge in self.edges(member, other, name):
                        yield path, replaced(other, inner_path, edge)
            case inspect.NamedTupleType() | inspect.StructType():
                for index, field in enumerate(kind.fields, len(_tag_of(kind))):
                    yield from self.edges(field.type, value[index], field.name, (*path, index))
            case inspect.TupleType():
                for index, item in enumerate(kind.item_types):
                    yield from self.edges(item, value[index], "", (*path, index))
            case inspect.VarTupleType():
                for length in (kind.min_length or 0, 2, kind.max_length or _LONG_LIST):
                    yield path, [value[-1]] * length
                yield from self.edges(kind.item_type, value[-1], "", (*path, len(value) - 1))
            case _:
                yield from ((path, edge) for edge in _edges_of_scalar(kind))


def _tag_of(kind):
    return [] if getattr(kind, "tag", None) is None else [kind.tag]


def _edges_of_scalar(kind):
    """A value outside its declared bounds never reaches a handler, so it is left out."""
    match kind:
        case inspect.IntType():
            low = kind.ge if kind.gt is None else kind.gt + 1
            high = kind.le if kind.lt is None else kind.lt - 1
            low = -(2**63) if low is None else low
            high = 2**64 - 1 if high is None else high
            return sorted({low, high, *(each for each in _INTEGERS if low < each < high)})
        case inspect.FloatType():
            return [each for each in _FLOATS if kind.ge is None or each >= kind.ge]
        case inspect.StrType():
            return [each[: kind.max_length] for each in _TEXTS]
        case inspect.BoolType():
            return [False, True]
        case inspect.BytesType():
            return [b"\0", b"\xff" * 300]
    return []


def replaced(value, path, new):
    """Return a copy of a value, with another at one path."""
    if not path:
        return new
    copy = list(value)
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy
