"""`manage.py mqcluster_prune_inbox`: forgetting messages that were handled long ago."""

from typing import Any

from django import db
from django.core.management.base import BaseCommand, CommandError, CommandParser

from mqcluster.django import inbox
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.durations import parse_duration_ms


class Command(BaseCommand):
    """`inbox.prune`, for cron."""

    help = "Delete the inbox's old records. A repeat of one of their messages would then count as new."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--older-than", required=True, help="A duration, such as 7d.")
        parser.add_argument("--database", choices=tuple(db.connections), help="The database that has the inbox.")

    def handle(self, *args: Any, older_than: str, database: str | None, **options: Any) -> str:
        try:
            deleted = inbox.prune(older_than=parse_duration_ms(older_than) / 1000, using=database)
        except InvalidRequest as error:
            raise CommandError(str(error)) from None
        return f"Records deleted: {deleted:,}"
