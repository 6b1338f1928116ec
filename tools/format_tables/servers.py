"""Finds out, from the handlers, which servers answer each request."""

import pkgutil
from collections import defaultdict
from importlib import import_module

from mqcluster import cluster

# By the start of the handler's module. Every other handler is the leader's.
_SERVERS = {
    "mqcluster.cluster.server.": "any server",
    "mqcluster.cluster.handlers.any_broker": "any broker",
    "mqcluster.cluster.nameserver.": "name server",
}


def servers_by_request() -> dict[type, set[str]]:
    found: dict[type, set[str]] = defaultdict(set)
    for module in pkgutil.walk_packages(cluster.__path__, f"{cluster.__name__}."):
        server = next((name for start, name in _SERVERS.items() if module.name.startswith(start)), "leader")
        for part in vars(import_module(module.name)).values():
            if isinstance(part, type) and part.__module__ == module.name:
                for method in vars(part).values():
                    if (request := getattr(method, "handled_request", None)) is not None:
                        found[request].add(server)
    return dict(found)
