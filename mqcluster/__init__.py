"""A message broker with RocketMQ's features on a Raft-replicated log. These names are its trio API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mqcluster.client.admin.admin import Admin
    from mqcluster.client.admin.dead_letters import DeadLetter
    from mqcluster.client.admin.lookup import GroupProgress, MessageStory
    from mqcluster.client.admin.schedules import ScheduleInfo
    from mqcluster.client.client import Client, connect
    from mqcluster.client.consumer.message_batch import MessageBatch
    from mqcluster.client.consumer.subscription import Subscription
    from mqcluster.client.message import Message
    from mqcluster.client.producer.producer import Producer
    from mqcluster.client.producer.receipts import Pending, Receipt
    from mqcluster.client.producer.records import Outgoing
    from mqcluster.client.producer.request_reply import Reply
    from mqcluster.client.producer.transactions import Decision, Transaction, TransactionInfo
    from mqcluster.embedding.core import EmbeddedBroker, embed
    from mqcluster.embedding.servers import embed_name_server
    from mqcluster.protocol.errors import (
        AccessDenied,
        BrokerFailed,
        Conflict,
        Damaged,
        DiskFull,
        Error,
        GroupReplaced,
        InternalError,
        InvalidRequest,
        LimitExceeded,
        NotFound,
        ProtocolError,
        Refused,
        RequestFailed,
        Unavailable,
        UnknownOutcome,
    )
    from mqcluster.protocol.reports import (
        ClientInfo,
        ConsumerGroupInfo,
        FeedInfo,
        GroupStatus,
        HeldMessage,
        LaneStatus,
        MemberStatus,
        QueueProgress,
        RouteInfo,
        ScrubReport,
        TopicInfo,
        TopicShare,
    )

__all__ = [
    "AccessDenied",
    "Admin",
    "BrokerFailed",
    "Client",
    "ClientInfo",
    "Conflict",
    "ConsumerGroupInfo",
    "Damaged",
    "DeadLetter",
    "Decision",
    "DiskFull",
    "EmbeddedBroker",
    "Error",
    "FeedInfo",
    "GroupProgress",
    "GroupReplaced",
    "GroupStatus",
    "HeldMessage",
    "InternalError",
    "InvalidRequest",
    "LaneStatus",
    "LimitExceeded",
    "MemberStatus",
    "Message",
    "MessageBatch",
    "MessageStory",
    "NotFound",
    "Outgoing",
    "Pending",
    "Producer",
    "ProtocolError",
    "QueueProgress",
    "Receipt",
    "Refused",
    "Reply",
    "RequestFailed",
    "RouteInfo",
    "ScheduleInfo",
    "ScrubReport",
    "Subscription",
    "TopicInfo",
    "TopicShare",
    "Transaction",
    "TransactionInfo",
    "Unavailable",
    "UnknownOutcome",
    "connect",
    "embed",
    "embed_name_server",
]

# Names load on first use, in this order, so that a client never imports the broker and `--help` imports neither.
_MODULES = (
    "protocol.errors",
    "protocol.reports",
    "client.client",
    "client.message",
    "client.consumer.message_batch",
    "client.producer.receipts",
    "client.admin.dead_letters",
    "client.producer.transactions",
    "client.producer.records",
    "client.producer.request_reply",
    "client.admin.lookup",
    "client.admin.schedules",
    "embedding.servers",
    "embedding.core",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("aio", "blocking"):
            return import_module(f"mqcluster.{name}")
        for module in _MODULES if name in __all__ else ():
            if (value := getattr(import_module(f"mqcluster.{module}"), name, None)) is not None:
                globals()[name] = value
                return value
        raise AttributeError(f"module 'mqcluster' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
