"""The requests that find, create, resize, list and delete topics."""

from collections.abc import Collection
from typing import NamedTuple

from mqcluster.protocol.auth.quotas import Counted, Creation
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import TopicId
from mqcluster.protocol.layouts import Layout, Whereabouts
from mqcluster.protocol.reports import TopicShare
from mqcluster.protocol.requests.base import Done, OperatorRequest, Request, Rows
from mqcluster.protocol.schema import UInt63


class LocateTopic(Request[Whereabouts], tag=9):
    """Ask what a broker group knows of a topic."""

    right = Right.ANY

    topic: str

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class EnsureTopic(Request[Whereabouts], tag=4):
    """A producer's way to create a topic. It changes none that has queues in this broker group."""

    right = Right.PRODUCE

    topic: str
    layout: Layout

    def named_topics(self) -> Collection[str]:
        return (self.topic,)

    def creation(self) -> Creation:
        return Creation(Counted.TOPIC, self.topic)


class PlaceTopic(OperatorRequest[Whereabouts], tag=14):
    """Create a topic, or give it a new layout."""

    topic: str
    layout: Layout
    read_queues: UInt63 | None  # how many queues this broker group reads at least
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return (self.topic,)

    def creation(self) -> Creation:
        return Creation(Counted.TOPIC, self.topic)


class ShrinkTopic(OperatorRequest[Done], tag=18):
    """Stop reading a topic's last queues. It is refused unless they are drained."""

    topic: str
    read_queues: UInt63
    only_check: bool
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return (self.topic,)

    def is_write(self) -> bool:
        return not self.only_check


class DeleteTopic(Request[Done], tag=17):
    """Delete a topic. The id keeps a repeat from deleting a newer topic of the same name."""

    right = Right.ADMIN
    writes = True

    topic: str
    topic_id: TopicId

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class ShowTopic(Request[TopicShare], tag=16):
    """Ask for the offsets of a topic's queues in this broker group."""

    right = Right.ANY

    topic: str

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class ListedTopic(NamedTuple):
    """A topic's name, and its queues in one broker group."""

    name: str
    share: TopicShare


class ListTopics(Request[Rows[ListedTopic]], tag=15):
    """Ask for a page of the topics, in order of name. An empty page is the last."""

    right = Right.ANY

    after: str


class ListWrittenGroups(Request[Rows[str]], tag=87):
    """Ask for the names of the other broker groups that some topic is written in."""

    right = Right.LOGIN
