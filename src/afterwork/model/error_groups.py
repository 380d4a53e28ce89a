"""Sorts jobs by their last error. Grouping and the filter both ask here, so that a group's key selects its jobs."""

import re

from afterwork.model.record import Record

REDACTED = "(redacted)"
# No filter selects these two.
ENCRYPTED = "(encrypted)"
OTHER = "(other)"

# Ids and long numbers differ from job to job. Short numbers, such as HTTP statuses, tell errors apart.
_VARYING = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-f]+|[0-9a-f]{16,}|[0-9]{4,}", re.I)
_LONGEST = 200


def error_group_of(record: Record) -> str | None:
    """Takes a record in the clear."""
    for attempt in reversed(record.attempts):
        if attempt.error:
            # A key passes through forms and shells, which drop white space at its ends.
            return _VARYING.sub("#", attempt.error.lstrip().partition("\n")[0][:_LONGEST]).strip() or "(blank)"
    return REDACTED if record.redacted else None
