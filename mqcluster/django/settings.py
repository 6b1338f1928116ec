"""The setting MQCLUSTER."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.net.address import DEFAULT_ADDRESS, parse_servers
from mqcluster.protocol.util.times import DEFAULT_TIMEOUT_S, to_seconds

_KEYS = ("SERVERS", "CREDENTIALS", "TIMEOUT", "COMPRESS")


class ClientSettings(NamedTuple):
    """The arguments of `connect`."""

    servers: str
    credentials: str | None
    timeout: float
    compress: bool


def read_settings() -> ClientSettings:
    """What the setting leaves out comes from the environment, as it does for `connect`."""
    given = getattr(settings, "MQCLUSTER", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured('MQCLUSTER must be a dict, such as {"SERVERS": "127.0.0.1:9400"}.')
    if unknown := [key for key in given if key not in _KEYS]:
        raise ImproperlyConfigured(f"MQCLUSTER has no key {unknown[0]!r}. Its keys are {', '.join(_KEYS)}.")
    try:
        servers = parse_servers(given.get("SERVERS") or os.environ.get("MQCLUSTER_SERVERS") or DEFAULT_ADDRESS)
        credentials = given.get("CREDENTIALS") or os.environ.get("MQCLUSTER_CREDENTIALS")
        return ClientSettings(
            servers=",".join(map(str, servers)),
            credentials=os.fspath(credentials) if credentials else None,
            timeout=to_seconds("TIMEOUT", given.get("TIMEOUT", DEFAULT_TIMEOUT_S)),
            compress=bool(given.get("COMPRESS")),
        )
    except (InvalidRequest, TypeError) as error:
        raise ImproperlyConfigured(f"MQCLUSTER is not valid: {error}") from None
