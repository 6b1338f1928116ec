"""Celery on mqcluster. After this import, `Celery(broker="mqcluster://HOST:PORT")` works."""

from celery.signals import worker_init
from kombu.transport import TRANSPORT_ALIASES

TRANSPORT_ALIASES["mqcluster"] = "mqcluster.celery.transport:Transport"


@worker_init.connect  # type: ignore[untyped-decorator]
def _let_workers_meet(**_: object) -> None:
    """Celery starts these two steps only on transports that they list. Mingle tells a new worker what was revoked."""
    from celery.worker.consumer import Gossip, Mingle

    Gossip.compatible_transports.add("mqcluster")
    Mingle.compatible_transports.add("mqcluster")
