"""The application that the workers of these tests run."""

import os

from celery import Celery
from celery.exceptions import Reject
from kombu import Exchange, Queue
from kombu.common import Broadcast

import mqcluster.celery  # noqa: F401


def make_app():
    app = Celery("sample_tasks", broker="mqcluster://", backend="rpc://")
    app.conf.task_acks_late = True
    app.conf.worker_direct = True
    app.conf.task_queues = [
        Queue("celery", routing_key="celery"),
        Queue("feeds", Exchange("news", "topic"), routing_key="feed.#"),
        Broadcast("everyone"),
    ]
    return app


app = make_app()


@app.task(name="add")
def add(left, right):
    return left + right


@app.task(name="fail_twice", bind=True)
def fail_twice(self):
    if self.request.retries < 2:
        raise self.retry(countdown=0.05)
    return self.request.retries


@app.task(name="refuse")
def refuse():
    raise Reject("no such customer")


@app.task(name="die_once", bind=True, reject_on_worker_lost=True)
def die_once(self):
    if not self.request.delivery_info["redelivered"]:
        os._exit(1)
    return "survived"
