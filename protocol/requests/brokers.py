"""An operator's requests about the brokers themselves: status, membership, delay levels and the dashboard."""

from collections.abc import Collection

from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.reports import GroupStatus, LaneStatus, ScrubReport, UserQuota
from mqcluster.protocol.requests.base import Done, OperatorRequest, ReplyT, Request, Rows
from mqcluster.protocol.schema import Struct


class BrokerAdminRequest(Request[ReplyT]):
    """A request that concerns whole brokers, and so needs the admin right on every topic."""

    right = Right.ADMIN

    def named_topics(self) -> Collection[str]:
        return (EVERY_TOPIC,)


class ShowStatus(Request[GroupStatus], tag=10):
    """Ask any broker for the state of its group. Only the leader knows how far behind the others are."""

    right = Right.LOGIN


class TransferLeadership(BrokerAdminRequest[Done], tag=11):
    """Make another broker the leader."""

    writes = True

    address: str


class RemoveBroker(BrokerAdminRequest[Done], tag=12):
    """Take a broker out of its group."""

    writes = True

    address: str


class Scrub(BrokerAdminRequest[ScrubReport], tag=13):
    """Have one broker check all its data, and repair what is damaged."""


class ShowSchedule(BrokerAdminRequest[Rows[LaneStatus]], tag=21):
    """Ask how many delayed messages wait in each lane."""


class SetDelayLevels(OperatorRequest[Done], tag=22):
    """Replace the list of delay levels."""

    levels_ms: tuple[int, ...]
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return (EVERY_TOPIC,)


class ListQuotas(Request[Rows[UserQuota]], tag=83):
    """Ask for a page of the users who have a quota, by name. Only an admin of every topic sees others' quotas."""

    right = Right.ANY

    after: str


class DashboardLink(Struct):
    """A link that opens the dashboard."""

    url: str | None  # None if the broker serves none


class MakeDashboardLink(Request[DashboardLink], tag=86):
    """Ask for a link that opens the dashboard with the user's own rights."""

    right = Right.LOGIN

    lifetime_s: float
