"""Handlers whose effect on a Django database comes once."""

from mqcluster.client.message import Message
from mqcluster.django.models import InboxRecord
from mqcluster.django.transactions import database_in_transaction, database_of
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration
from mqcluster.relaying.rows import handled_before_ms, inbox_keys

__all__ = ["first_time", "prune"]


def first_time(message: Message, *, group: str, using: str | None = None) -> bool:
    """Record the message in the present `transaction.atomic()`. False means that it is a repeat: do nothing.

    Of two transactions that record one message at once, the later raises, and its retry gets False.
    """
    keys = inbox_keys(message, group)
    records = InboxRecord.objects.using(database_in_transaction(InboxRecord, using))
    names = {"consumer_group": group, "topic": message.topic}
    # The database may match names that differ in case.
    if names in records.filter(**names, message_key__in=keys).values(*names):
        return False
    records.create(**names, message_key=keys.current, handled_ms=current_clock().wall_ms())
    return True


def prune(*, older_than: Duration, using: str | None = None) -> int:
    """Forget messages that were handled that long ago, and return how many. A repeat of one would then count as new."""
    records = InboxRecord.objects.using(database_of(InboxRecord, using))
    deleted, _ = records.filter(handled_ms__lt=handled_before_ms(older_than)).delete()
    return deleted
