"""A shop on Celery. An order is charged at once, and its customer is asked for a review later.

celery -A celery_shop worker
python celery_shop.py o-1 o-2
"""

import os
import sqlite3
import sys
from contextlib import closing

from celery import Celery

import mqcluster.celery  # noqa: F401 - it adds the mqcluster:// transport

REVIEW_AFTER_S = float(os.environ.get("REVIEW_AFTER_S", 7 * 24 * 3600))

app = Celery("celery_shop", broker="mqcluster://")  # without an address, it uses MQCLUSTER_SERVERS
app.conf.task_acks_late = True


def record(order_id, event):
    with closing(sqlite3.connect("shop.db", timeout=30)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS events (order_id TEXT, event TEXT)")
        database.execute("INSERT INTO events VALUES (?, ?)", (order_id, event))


@app.task(name="charge")
def charge(order_id):
    record(order_id, "charged")


@app.task(name="ask_for_review")
def ask_for_review(order_id):
    record(order_id, "asked for a review")


def place_order(order_id):
    charge.apply_async([order_id], priority=9)
    ask_for_review.apply_async([order_id], countdown=REVIEW_AFTER_S)  # it waits in the brokers' log


if __name__ == "__main__":
    for order_id in sys.argv[1:]:
        place_order(order_id)
