"""The names that the three APIs share: messages, receipts, reports and errors."""

from mqcluster.client.admin.dead_letters import DeadLetter
from mqcluster.client.admin.lookup import GroupProgress, MessageStory
from mqcluster.client.admin.schedules import ScheduleInfo
from mqcluster.client.consumer.message_batch import MessageBatch
from mqcluster.client.message import Message
from mqcluster.client.producer.receipts import Receipt
from mqcluster.client.producer.records import Outgoing
from mqcluster.client.producer.request_reply import Reply
from mqcluster.client.producer.transactions import Decision, TransactionInfo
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
    "BrokerFailed",
    "ClientInfo",
    "Conflict",
    "ConsumerGroupInfo",
    "Damaged",
    "DeadLetter",
    "Decision",
    "DiskFull",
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
    "ProtocolError",
    "QueueProgress",
    "Receipt",
    "Refused",
    "Reply",
    "RequestFailed",
    "RouteInfo",
    "ScheduleInfo",
    "ScrubReport",
    "TopicInfo",
    "TopicShare",
    "TransactionInfo",
    "Unavailable",
    "UnknownOutcome",
]
