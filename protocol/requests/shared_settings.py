"""The requests by which brokers agree on the settings that a whole cluster shares.

A stamp orders two values of one setting: the one with the higher stamp is in force.
"""

from typing import NamedTuple

from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.requests.base import Request


class CurrentLevels(NamedTuple):
    """A broker group's delay levels, and how many times they have been set."""

    changes: int
    levels_ms: tuple[int, ...]


class ReportDelayLevels(Request[CurrentLevels], tag=140):
    """Tell the leader which delay levels a broker was started with."""

    right = Right.PEERS
    writes = True

    group_id: str
    address: str
    levels_ms: tuple[int, ...] | None  # None if it was given none
    is_new: bool  # the broker has only just joined


class SharedLevels(NamedTuple):
    """The delay levels."""

    levels_ms: tuple[int, ...]
    stamp: int


class SharedGroup(NamedTuple):
    """A consumer group's retry settings."""

    name: str
    max_retries: int | None
    max_retries_stamp: int
    retry_delays_ms: tuple[int, ...]
    retry_delays_stamp: int
    deleted_stamp: int  # 0 unless the group has been deleted, and not made again


class SharedSubscription(NamedTuple):
    """That a consumer group reads a topic, with which filter, and from when on."""

    group: str
    topic: str
    broadcast: str
    filter: FilterSpec | None
    filter_stamp: int
    started_stamp: int
    start_ms: int | None  # None if it has no offsets yet, or if its members choose their own
    has_offsets: bool
    previous_filter: FilterSpec | None = None  # members that bring it may still join


class SettingsPage(NamedTuple):
    """Some of one broker group's shared settings."""

    levels: SharedLevels | None
    groups: tuple[SharedGroup, ...]
    subscriptions: tuple[SharedSubscription, ...]


class SettingsScope(NamedTuple):
    """What is asked for besides the levels: everything, one topic's subscriptions, or one subscription."""

    topic: str = ""
    group: str = ""
    broadcast: str = ""


class SettingsCursor(NamedTuple):
    """Where a page starts. A full listing has the consumer groups first, and then the subscriptions."""

    after_group: str | None = ""  # None: the groups are done
    after_subscription: bytes = b""


class SharedSettingsReply(NamedTuple):
    """One page of a listing."""

    version: str  # it differs whenever any shared setting may have changed
    page: SettingsPage
    next: SettingsCursor | None
    now_ms: int  # the time by the clock that its `start_ms` are in


class ListSharedSettings(Request[SharedSettingsReply], tag=141):
    """Ask another broker group's leader for its shared settings. The page is empty if the caller has that version."""

    right = Right.PEERS

    scope: SettingsScope
    cursor: SettingsCursor
    known_version: str
