"""`manage.py afterwork ...`: the whole command line, on the project's App."""

import argparse
import os
from typing import Any

from django.core.management.base import BaseCommand

from afterwork.cli import main


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs an afterwork command, such as worker, status, jobs list or web. Give none to list them all."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--backend", default="", help="An alias in TASKS. By default the first of Afterwork's.")
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="command", help="The command and its options.")

    def handle(self, *args: str, **options: Any) -> None:
        os.environ["AFTERWORK_APP"] = f"afterwork.contrib.django:app:{options['backend']}"
        try:
            main(list(args))
        except SystemExit as ending:
            if ending.code:  # after a success, `call_command` must return
                raise
