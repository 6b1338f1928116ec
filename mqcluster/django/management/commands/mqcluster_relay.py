"""`manage.py mqcluster_relay`: sending the rows of the outbox."""

import threading
from typing import Any

from django import db
from django.core.management.base import BaseCommand, CommandError, CommandParser

from mqcluster.blocking import Client
from mqcluster.django.client import get_client
from mqcluster.django.models import OutboxMessage
from mqcluster.django.store import DjangoStore
from mqcluster.django.transactions import database_of
from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.durations import parse_duration_ms
from mqcluster.relaying.relay import Relay
from mqcluster.relaying.service import relay_until_signalled


class Command(BaseCommand):
    """The relay, on one of Django's databases."""

    help = "Send the messages that are committed to the outbox, until SIGTERM. It is safe to run several."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", choices=tuple(db.connections), help="The database that has the outbox.")
        parser.add_argument("--poll", default="100ms", help="How often to look at an empty outbox. By default, 100ms.")

    def handle(self, *args: Any, database: str | None, poll: str, **options: Any) -> None:
        alias = database_of(OutboxMessage, database)
        store = DjangoStore(alias)

        def relay(client: Client, stop: threading.Event) -> None:
            Relay(stop).run(store, client, poll_s)

        try:
            poll_s = parse_duration_ms(poll) / 1000
            # Even under AUTOCOMMIT = False, the relay's deletions must commit and its reads must see new rows.
            db.connections[alias].settings_dict["AUTOCOMMIT"] = True
            db.connections[alias].close()
            relay_until_signalled(get_client, relay)
        except Error as error:
            raise CommandError(str(error)) from None
        except db.Error as error:
            cause = str(error).partition("\n")[0]
            raise CommandError(f"cannot use the outbox: {cause}. Check DATABASES, and run: manage.py migrate") from None
