"""Takes the tables of release 0.1.0 to version 2. It reads and rewrites no row."""

from sqlalchemy import text

from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Plan

OLDEST_VERSION, OLDEST_RELEASE = 2, "0.2.0"

# Release 0.1.0 checks the version only when it starts. Without these names, one of its processes that was frozen
# during the migration can still enqueue, but can neither claim a job nor write a segment.
_RENAMED = (
    ("jobs", "token", "claim_token"),
    ("segments", "tag_sieve", "tag_bloom"),
    ("segments", "value_sieve", "value_bloom"),
)


def apply(dialect: Dialect, role: str) -> Plan[None]:
    for table, old, new in _RENAMED:
        if (yield dialect.find_column(f"afterwork_{table}", old), None):
            yield text(f"ALTER TABLE afterwork_{table} RENAME COLUMN {old} TO {new}"), None
