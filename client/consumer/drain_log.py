"""Saying which handlers a consumer waits for when it stops, and which it has cut short."""

import logging

from mqcluster.client.consumer.membership import GroupMembership

logger = logging.getLogger("mqcluster.client")

_MOST_IDS = 10


def log_waiting(membership: GroupMembership) -> None:
    if running := _describe_running(membership):
        logger.info("stopping; waiting for %s", running)


def log_cut_short(membership: GroupMembership) -> None:
    if running := _describe_running(membership):
        logger.warning("the time to drain is up; cutting short %s. Unfinished messages will come again", running)


def _describe_running(membership: GroupMembership) -> str:
    """Once a membership has stopped, the only messages that are still open are those that handlers have."""
    membership.apply_queued_acks()
    batches = [batch for member in membership.members.values() for batch in member.prefetched.batches]
    ids = sorted(message.id for batch in batches for message in batch.open_messages() if batch.is_open(message))
    if len(ids) <= 1:
        return f"the handler of {ids[0]}" if ids else ""
    more = ", ..." if len(ids) > _MOST_IDS else ""
    return f"the handlers of {len(ids):,} messages: {', '.join(ids[:_MOST_IDS])}{more}"
