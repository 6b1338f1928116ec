"""What brokers tell name servers, and what both tell clients of the cluster's groups."""

from typing import Final, NamedTuple

DEFAULT_NAMESRV_ADDRESS = "127.0.0.1:9876"
REGISTER_PERIOD_S = 1.0
EXPIRY_S = 10.0
ROWS_PER_PAGE = 500

# The tables that a leader keeps up to date at each name server.
TOPICS: Final = 0  # topic -> (write queues, read queues)
CLIENTS: Final = 1  # a key of `client_key` -> True


class Registration(NamedTuple):
    """What a broker tells a name server about itself and its group, every `REGISTER_PERIOD_S`."""

    address: str
    cluster: str
    group_name: str
    group_id: str
    term: int
    leading: bool
    members: tuple[str, ...]


REGISTRATION = (str, str, str, str, int, bool, tuple)


class Listing(NamedTuple):
    """Enough to reach a broker group. Its brokers say which of them leads."""

    name: str
    id: str
    members: tuple[str, ...]


def client_key(kind: str, name: str, group: str = "", topic: str = "") -> str:
    """Join the names with spaces, which no name contains."""
    return f"{kind} {name} {group} {topic}"
