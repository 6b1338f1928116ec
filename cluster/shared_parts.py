"""The parts of a broker that outlive a term, and that each term as leader uses."""

from collections.abc import Callable
from typing import NamedTuple

from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.stats.collector import StatisticsCollector
from mqcluster.cluster.stats.counters import Counters
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.registry import Listing
from mqcluster.protocol.util.supervisor import Supervisor


class SharedParts(NamedTuple):
    """What `Service` hands to each `LeaderTerm`, besides the node and the state."""

    settings: Settings
    credentials: Credentials
    supervisor: Supervisor
    counters: Counters
    lookup_index: Index
    progress: SubscriptionProgress
    statistics: StatisticsCollector
    other_groups: Callable[[], tuple[Listing, ...]]  # as the name servers list them now
    find_client: Callable[[str], ConnectionContext | None]  # the connection of the client that has this name
