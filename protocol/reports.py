"""What the admin requests report."""

from typing import NamedTuple


class MemberStatus(NamedTuple):
    """One broker, as the broker that was asked sees it."""

    address: str
    role: str  # leader, follower, learner or unreachable
    lag: int | None = None  # log entries behind the leader; None if that is not known
    clock_skew_ms: int | None = None  # how far its clock is ahead of the group's time
    disk_full: bool = False
    state_differs: bool = False  # when it was last compared, its state was not a majority's. Only the leader knows


class Hold(NamedTuple):
    """What keeps retention from freeing a part of the log.

    Without a group, it is a topic whose messages have not expired. Without either, waiting messages fill the log.
    """

    group: str | None
    topic: str | None
    broadcast: str | None

    def explain(self) -> str:
        if self.group is None and self.topic is not None:
            return (
                f"Its messages have not expired, and topic {self.topic!r} has the most. Add disk space, delete "
                f"the topic, or give it a shorter retention: mqcluster topic update '{self.topic}' --retention DURATION"
            )
        if self.group is None:
            return (
                "It is filled by delayed messages, open transactions and dead letters. "
                "Wait for them, or cancel, decide or purge some."
            )
        member = f" (broadcast member {self.broadcast!r})" if self.broadcast else ""
        remedy = f"remove-member '{self.group}' '{self.broadcast}'" if self.broadcast else f"delete '{self.group}'"
        return (
            f"It is held by group {self.group!r}{member}, which has not consumed the oldest messages of "
            f"{self.topic!r}. Let it catch up, or run: mqcluster group {remedy}"
        )


class SlowedUser(NamedTuple):
    """A user whose requests have had to wait for its quota in the last 10 seconds."""

    user: str
    direction: str  # send or read
    quota_bytes_per_s: int
    waiting_requests: int  # at this moment. Of one connection's sends, only the first counts

    def explain(self) -> str:
        return (
            f"User {self.user!r} is being slowed to its quota: it may {self.direction} {self.quota_bytes_per_s:,} "
            f"bytes a second. To change that, run: mqcluster user quota {self.user} --{self.direction}-rate SIZE"
        )


class Allowance(NamedTuple):
    """One field of a user's quota, and what the user has used of it at the broker that was asked."""

    name: str  # send_rate, read_rate, connections, topics or groups
    limit: int
    used: int  # for a rate, the bytes since that broker started
    refusals: int  # since then


class UserQuota(NamedTuple):
    """The fields of a user's quota that have a limit."""

    user: str
    broker_group: str
    allowances: tuple[Allowance, ...]


class TopicUsage(NamedTuple):
    """What a topic takes of one broker group's log, and why."""

    name: str
    size_bytes: int  # of all its messages that are kept, with its groups' retries
    waiting_bytes: int  # how much of that is delayed messages, open transactions and dead letters
    retention_ms: int | None  # its own, or else the leader's setting. None is forever
    retention_bytes: int | None  # its own limit
    held_by: Hold | None  # what keeps messages that retention would have deleted
    refuses_sends: bool
    deleted_early: int  # messages that a size limit has taken before their time, since this broker began to lead

    def joined(self, other: "TopicUsage") -> "TopicUsage":
        """Add what the topic takes in another broker group."""
        return self._replace(
            size_bytes=self.size_bytes + other.size_bytes,
            waiting_bytes=self.waiting_bytes + other.waiting_bytes,
            held_by=self.held_by or other.held_by,
            refuses_sends=self.refuses_sends or other.refuses_sends,
            deleted_early=self.deleted_early + other.deleted_early,
        )


class GroupStatus(NamedTuple):
    """A broker group: its leader, its members and the size of its log."""

    name: str
    id: str
    term: int
    leader: str | None
    log_bytes: int
    members: tuple[MemberStatus, ...]
    held_by: Hold | None = None  # only the leader knows
    slowed: tuple[SlowedUser, ...] = ()
    largest_topics: tuple[TopicUsage, ...] = ()  # only the leader knows


class TopicShare(NamedTuple):
    """A topic's queues in one broker group."""

    broker_group: str
    write_queues: int
    end_offsets: tuple[int, ...]  # for each queue that is read, the offset of its next message
    start_offsets: tuple[int, ...]  # and of the oldest that retention has kept
    usage: TopicUsage

    @property
    def messages(self) -> int:
        return sum(self.end_offsets) - sum(self.start_offsets)

    @property
    def read_queues(self) -> int:
        return len(self.end_offsets)


class TopicInfo(NamedTuple):
    """A topic, with its queues in each broker group that has any."""

    name: str
    shares: tuple[TopicShare, ...]

    @property
    def end_offsets(self) -> tuple[int, ...]:
        return tuple(end for share in self.shares for end in share.end_offsets)

    @property
    def queues(self) -> int:
        """How many are read, in all its broker groups."""
        return len(self.end_offsets)

    @property
    def write_queues(self) -> int:
        return sum(share.write_queues for share in self.shares)

    @property
    def messages(self) -> int:
        """How many are kept."""
        return sum(share.messages for share in self.shares)

    @property
    def size_bytes(self) -> int:
        """What those take on one broker of each broker group."""
        return sum(share.usage.size_bytes for share in self.shares)


class ClientInfo(NamedTuple):
    """A live producer, or a member of a consumer group."""

    kind: str  # producer or consumer
    name: str
    group: str | None
    topic: str | None
    broker_groups: tuple[str, ...]


class RouteInfo(NamedTuple):
    """What a name server knows of a topic in one broker group."""

    topic: str
    broker_group: str
    leader: str | None
    write_queues: int
    read_queues: int


class ScrubReport(NamedTuple):
    """What one broker checked in a scrub."""

    address: str
    checked_bytes: int
    repairs: int  # since that broker started


class LaneStatus(NamedTuple):
    """The delayed messages of one delay level, or those that have an exact time."""

    level: int | None  # None for the lane of exact times
    delay_ms: int | None  # None for that lane, and for a level that is no longer on the list
    released: int  # the lane's offset: how many messages it has released
    waiting: int
    next_due_ms: int | None


class QueueProgress(NamedTuple):
    """How far a consumer group has got in one queue."""

    queue: int
    owner: str | None  # the RocketMQ consumer that has locked it
    offset: int  # of the first message that is not acknowledged
    lag: int
    broker_group: str = ""


class FeedInfo(NamedTuple):
    """A subscription: a group's reading of one topic, or one broadcast member's."""

    topic: str
    broadcast: str | None
    filter_kind: str | None  # tags or sql; None until a member has joined
    filter: str | None
    members: tuple[str, ...]
    queues: tuple[QueueProgress, ...]
    retrying: int
    dead_letters: int
    oldest_unread_age_ms: int | None
    held: tuple[int, ...] = ()  # for each of `members`, how many messages it holds

    @property
    def lag(self) -> int:
        """How many messages are still owed: unread, in flight or retrying."""
        return sum(queue.lag for queue in self.queues) + self.retrying


class HeldMessage(NamedTuple):
    """A message that a member of a group has been leased, and has not settled."""

    id: str
    topic: str
    broadcast: str | None
    broker_group: str
    queue: int
    offset: int
    attempt: int
    member: str
    held_ms: int  # after a failover, it counts from then
    member_is_silent: bool  # its process is connected, but paused or holding the GIL


class ConsumerGroupInfo(NamedTuple):
    """A consumer group's retry settings, and its subscriptions."""

    name: str
    max_retries: int | None  # None: 16, or no limit for ordered consumers
    retry_delays_ms: tuple[int, ...]
    feeds: tuple[FeedInfo, ...]

    @property
    def lag(self) -> int:
        return sum(subscription.lag for subscription in self.feeds)
