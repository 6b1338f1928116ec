"""Retention so short that the log is truncated all through a run."""

import os

SHORT_RETENTION = f"{__name__}:shorten"


def shorten():
    os.environ["MQCLUSTER_RETENTION"] = "300ms"
