"""Messages that commit with a Django transaction."""

import json
from collections.abc import Sequence
from typing import Unpack

from mqcluster.client.producer.records import Body, SendOptions
from mqcluster.django.client import get_client
from mqcluster.django.models import OutboxMessage
from mqcluster.django.store import DjangoStore
from mqcluster.django.transactions import database_in_transaction, database_of
from mqcluster.relaying.relay import Relay
from mqcluster.relaying.rows import make_row

__all__ = ["add", "relay_all"]


def add(
    topic: str,
    body: Body,
    *,
    tag: str | None = None,
    keys: Sequence[str] | None = None,
    shard_key: str | None = None,
    using: str | None = None,
    **options: Unpack[SendOptions],
) -> str:
    """Write a message in the present `transaction.atomic()`, and return its deduplication key."""
    row = make_row(topic, body, tag, keys, shard_key, options)
    messages = OutboxMessage.objects.using(database_in_transaction(OutboxMessage, using))
    messages.create(topic=row.topic, body=row.body, options=json.dumps(row.options))
    return str(row.options["dedup_key"])


def relay_all(*, using: str | None = None) -> int:
    """For a test: send the rows that this thread can see, even uncommitted ones, and return how many."""
    relay = Relay()
    store = DjangoStore(database_of(OutboxMessage, using))
    total = 0
    while sent := relay.run_once(store, get_client()):
        total += sent
    return total
