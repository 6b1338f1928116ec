"""The same Celery application for either broker: late acks, confirmed publishing, and no results."""

import os

from celery import Celery

import mqcluster.celery  # noqa: F401
from benchmarks.workers.handlers import empty


def make_app(broker, queue):
    app = Celery("bench", broker=broker, set_as_current=False)
    app.conf.update(
        task_acks_late=True,
        task_ignore_result=True,
        task_default_queue=queue,
        task_default_queue_type="quorum",
        broker_transport_options={"confirm_publish": True},
    )
    app.task(empty, name="empty")
    return app


app = make_app(os.environ.get("BENCH_BROKER"), os.environ.get("BENCH_QUEUE"))
