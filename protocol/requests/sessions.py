"""The requests that concern the connection itself. Brokers and name servers both take them."""

from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.schema import UInt63
from mqcluster.protocol.views import View


class Watch(Request[View], tag=1):
    """Ask for the server's view, now and after each change. The views come under request id 0."""

    right = Right.LOGIN

    client_name: str


class Abandon(Request[Done], tag=7):
    """Say that the reply to an earlier request is no longer wanted. It has no reply."""

    right = Right.LOGIN

    request_id: UInt63


class Ping(Request[Done], tag=8):
    """Say that the client is alive. It has no reply, but the server may send a heartbeat."""

    right = Right.LOGIN
