"""What brokers tell name servers, and what both tell clients of the cluster's groups."""

from typing import NamedTuple

DEFAULT_NAMESRV_ADDRESS = "127.0.0.1:9876"
REGISTER_PERIOD_S = 1.0
EXPIRY_S = 10.0
ROWS_PER_PAGE = 500


class Registration(NamedTuple):
    """What a broker tells a name server about itself and its group, every `REGISTER_PERIOD_S`."""

    address: str
    cluster: str
    group_name: str
    group_id: str
    term: int
    leading: bool
    members: tuple[str, ...]


class Listing(NamedTuple):
    """Enough to reach a broker group. Its brokers say which of them leads."""

    name: str
    id: str
    members: tuple[str, ...]


class ClientId(NamedTuple):
    """A producer, or a member of a consumer group."""

    kind: str  # "producer" or "consumer"
    name: str
    group: str = ""
    topic: str = ""
