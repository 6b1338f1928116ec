"""Choosing a table's database, and making sure that the program has a transaction there."""

from django.db import connections, router
from django.db.models import Model

from mqcluster.protocol.errors import InvalidRequest


def database_of(model: type[Model], using: str | None) -> str:
    """Even reads go where writes do, since a replica may be behind."""
    return using or router.db_for_write(model)


def database_in_transaction(model: type[Model], using: str | None) -> str:
    """Return the table's database, or raise unless a rollback would undo a write to it."""
    alias = database_of(model, using)
    if connections[alias].get_autocommit():
        raise InvalidRequest(
            f"the database {alias!r} is not in a transaction, so a row of {model._meta.db_table} could not commit or "
            "roll back with your other changes. Nothing was written. Call this inside transaction.atomic(), and if "
            "that is on another database, give the same `using`."
        )
    return alias
