"""A made-up later release: `python version3.py OLDEST_VERSION COMMAND...`. It adds a column."""

import sys
from types import SimpleNamespace

from sqlalchemy import text

from afterwork.cli import main
from afterwork.store import migrations


def apply(dialect, role):
    yield text("ALTER TABLE afterwork_jobs ADD COLUMN colour VARCHAR(10)"), None


oldest = int(sys.argv[1])
migrations.MIGRATIONS.append(SimpleNamespace(apply=apply, OLDEST_VERSION=oldest, OLDEST_RELEASE=f"0.{oldest}.0"))
migrations.VERSION = 3
main(sys.argv[2:])
