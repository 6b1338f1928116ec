"""A broker's settings."""

import re
from dataclasses import dataclass
from pathlib import Path

from mqcluster.cluster.auth.authentication import check_addresses
from mqcluster.protocol.auth.credentials import CredentialsPath
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import KIB, MAX_BODY_BYTES, MAX_BROKERS, MIB, check_name
from mqcluster.replication.raft.timeouts import DEFAULT_ELECTION_TIMEOUT_S, Timeouts, check_election_timeout
from mqcluster.scheduler.leader.back_check import CheckPolicy

DEFAULT_MIN_FREE_BYTES = 512 * MIB
DEFAULT_DEDUP_WINDOW_S = 600.0
DEFAULT_RETENTION_S = 72 * 3600.0
DEFAULT_STATE_CHECK_INTERVAL_S = 600.0
DEFAULT_CLUSTER_NAME = "DefaultCluster"
DEFAULT_CHECK_POLICY = CheckPolicy(first_ms=6000, interval_ms=30_000, max_checks=15)
_MOST_CHECKS = 255
_SHORTEST_STATE_CHECK_INTERVAL_S = 0.01


def parse_hours(text: str) -> tuple[int, ...]:
    """Read hours of the day, such as `4`, `2,14` or RocketMQ's `02;14`."""
    words = re.sub("[,;]", " ", text).split()
    if not all(re.fullmatch("[01]?[0-9]|2[0-3]", word) for word in words):
        raise InvalidRequest(f"{text!r:.60} is not a list of hours from 0 to 23. Write it like 4 or 2,14.")
    return tuple(sorted(set(map(int, words))))


def check_body_limit(limit_bytes: int) -> None:
    if not KIB <= limit_bytes <= MAX_BODY_BYTES:
        raise LimitExceeded(
            f"the body limit cannot be {limit_bytes:,} bytes. Give {KIB:,} to {MAX_BODY_BYTES:,} "
            f"({MAX_BODY_BYTES // MIB} MiB); split larger bodies, or store them elsewhere and send a reference."
        )


def check_retention(retention_s: float) -> None:
    if retention_s <= 0:
        raise InvalidRequest("a retention of zero would keep no message for a new group. Give a time, such as 72h.")


def check_retention_size(size_bytes: int) -> None:
    if size_bytes <= 0:
        raise InvalidRequest("a retention size of zero would refuse every send. For no limit, leave it out.")


def check_max_checks(max_checks: int) -> None:
    if not 0 < max_checks <= _MOST_CHECKS:
        raise InvalidRequest(f"a transaction cannot get {max_checks:,} checks. Give 1 to {_MOST_CHECKS}.")


def check_check_interval(interval_s: float) -> None:
    if interval_s <= 0:
        raise InvalidRequest("a transaction's checks need some time between them. Give a time, such as 30s.")


def check_state_check_interval(interval_s: float) -> None:
    if interval_s < _SHORTEST_STATE_CHECK_INTERVAL_S:
        raise InvalidRequest("comparisons of the brokers' states need some time between them. Give 10ms or more.")


def check_levels(levels_ms: tuple[int, ...]) -> None:
    check_delay_list("delay levels", levels_ms, shortest_ms=1)


@dataclass(frozen=True)
class Settings:
    """All that a broker is started with. Making one checks it."""

    data_dir: Path
    listen: str
    advertise: str | None = None
    peers: tuple[str, ...] = ()
    broker_group: str | None = None  # None: the stored name, or else "default"
    auto_create_topics: bool = True
    dedup_window_s: float = DEFAULT_DEDUP_WINDOW_S
    min_free_bytes: int = DEFAULT_MIN_FREE_BYTES
    check_policy: CheckPolicy = DEFAULT_CHECK_POLICY
    credentials: CredentialsPath = None  # None: the per-user secret, on loopback
    namesrv: tuple[str, ...] = ()
    cluster_name: str = DEFAULT_CLUSTER_NAME
    retention_s: float = DEFAULT_RETENTION_S
    retention_bytes: int | None = None
    delete_hours: tuple[int, ...] = ()  # the local hours in which segments go by age; empty is any
    max_body_bytes: int = MAX_BODY_BYTES
    delay_levels_ms: tuple[int, ...] | None = None  # None leaves the replicated list as it is
    state_check_interval_s: float = DEFAULT_STATE_CHECK_INTERVAL_S
    election_timeout_s: float = DEFAULT_ELECTION_TIMEOUT_S

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.election_timeout_s)

    def __post_init__(self) -> None:
        check_addresses(self.listen, self.advertise, self.peers + self.namesrv, has_tls=self.credentials is not None)
        if len({*self.peers, self.advertise or self.listen}) > MAX_BROKERS:
            raise LimitExceeded(f"a group has at most {MAX_BROKERS} brokers. List fewer peers.")
        check_election_timeout(self.election_timeout_s)
        check_max_checks(self.check_policy.max_checks)
        check_check_interval(self.check_policy.interval_ms / 1000)
        if self.broker_group is not None:
            check_name("broker group", self.broker_group)
        check_name("cluster", self.cluster_name)
        check_retention(self.retention_s)
        if self.retention_bytes is not None:
            check_retention_size(self.retention_bytes)
        if not all(type(hour) is int and 0 <= hour < 24 for hour in self.delete_hours):
            raise InvalidRequest(f"delete_hours is {self.delete_hours!r:.60}. Give hours from 0 to 23.")
        check_body_limit(self.max_body_bytes)
        check_state_check_interval(self.state_check_interval_s)
        if self.delay_levels_ms is not None:
            check_levels(self.delay_levels_ms)
