"""`manage.py mqcluster_worker`: `mqcluster worker`, with Django's settings and hooks."""

from argparse import ArgumentParser
from typing import Any

from django import db
from django.core.management.base import BaseCommand, CommandError, CommandParser

from mqcluster.cli.main import main
from mqcluster.django.settings import read_settings


class Command(BaseCommand):
    """It passes its arguments on, so it has every option that `mqcluster worker` has."""

    help = "Call a function for each message. It takes the arguments of `mqcluster worker`."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs="*", metavar="ARGUMENT", help="Run it with --help to see them.")

    def run_from_argv(self, argv: list[str]) -> None:
        """Keep Django's parser from the worker's options. Django has acted on these two by now."""
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _, for_worker = parser.parse_known_args(argv[2:])
        super().run_from_argv([*argv[:2], "--", *for_worker])

    def handle(self, *args: str, **options: Any) -> None:
        if "--trio" in args:
            raise CommandError("Django's async calls need asyncio. Leave --trio out.")
        settings = read_settings()
        given = ["--servers", settings.servers, "--timeout", f"{round(settings.timeout * 1000)}ms"]
        if settings.credentials is not None:
            given += ["--credentials", settings.credentials]
        db.connections.close_all()  # this process only supervises
        main(["worker", "--hooks", "mqcluster.django.hooks", *given, *args], prog_name="mqcluster")
