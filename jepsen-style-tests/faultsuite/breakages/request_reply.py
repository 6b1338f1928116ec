"""Breakages of request-reply."""

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.handlers import request_reply


def replies_crossed():
    """The leader passes each reply on with the body of the one before."""
    reply_class = request_reply._Reply
    bodies = [b""]

    def with_stale_body(caller, correlation_id, error, body, awaited_until):
        bodies.append(body)
        return reply_class(caller, correlation_id, error, bodies.pop(0), awaited_until)

    request_reply._Reply = with_stale_body


REPLY_BREAKAGES = (Breakage(replies_crossed, "kill-leader", "wrong answer"),)
