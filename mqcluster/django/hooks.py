"""The hooks of `mqcluster worker` that treat each message as Django treats a request."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import django
from asgiref.sync import sync_to_async
from django import db

from mqcluster.client.message import Message


@contextmanager
def around_process() -> Iterator[None]:
    django.setup()
    try:
        yield
    finally:
        db.connections.close_all()


@contextmanager
def around_message(message: Message) -> Iterator[None]:
    _tidy_connections()
    try:
        yield
    finally:
        _tidy_connections()


@asynccontextmanager
async def around_async_message(message: Message) -> AsyncIterator[None]:
    """An async handler's queries run on another thread, which has the connections."""
    await sync_to_async(_tidy_connections)()
    try:
        yield
    finally:
        await sync_to_async(_tidy_connections)()


def _tidy_connections() -> None:
    """Close those that are broken or past CONN_MAX_AGE, and forget the queries that DEBUG keeps."""
    db.reset_queries()
    db.close_old_connections()
