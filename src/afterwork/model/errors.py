"""Every error that Afterwork raises on purpose. Each message is one sentence for a user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class AfterworkError(Exception):
    """The base of all the errors below."""


class InvalidInput(AfterworkError, ValueError):
    """A value was refused, and nothing was written."""


class ConfigError(InvalidInput):
    """A setting is missing, misspelt or contradicts another."""


class MissingDependency(ConfigError):
    """An extra that this feature needs is not installed."""


class InvalidArguments(InvalidInput, TypeError):
    """A job's arguments do not fit its task, or JSON."""


class OtherSignature(InvalidArguments):
    """The arguments were written for another version of the task."""


class PayloadTooLarge(InvalidInput):
    """A payload or a result is over `max_payload_size`."""


class NotFound(AfterworkError, LookupError):
    """No job, schedule or hold has that id."""


class JobNotFound(NotFound):
    """No such job is live or archived."""


class Conflict(AfterworkError):
    """The request is well formed, but the present state rules it out."""


class OutOfStep(Conflict):
    """The database is restored or a copy, or a tier is not the one that it knows, so no tier is touched."""


class JobFailed(AfterworkError):
    """A result was asked of a job that ended without one."""


class MissingKey(AfterworkError):
    """Encrypted data cannot be read with the keys at hand."""


class DatabaseError(AfterworkError):
    """The database refused a statement."""


class DatabaseUnavailable(DatabaseError):
    """The database cannot be reached, or the connection was lost."""


class RowRefused(DatabaseError):
    """The database refused a row for what is in it, so trying again will not help."""


class DatabaseBusy(DatabaseError):
    """A transaction lost a deadlock and was rolled back."""


class DatabaseTimeout(DatabaseError):
    """A statement ran, or waited for a lock, longer than the server allows."""


class NotMigrated(AfterworkError):
    """The database lacks Afterwork's tables, or their newest version."""


class UnsupportedFormat(AfterworkError):
    """The data was written by a newer release."""


class VerificationFailed(AfterworkError):
    """A body did not read back as it was written, so nothing was moved."""


class SegmentDamaged(AfterworkError):
    """A stored body does not match its header."""


class SegmentMissing(SegmentDamaged):
    """A tier lacks a body that the catalog places there."""


class SegmentUnreadable(SegmentDamaged):
    """A tier answers, but refuses this one object, as S3 does with one in Glacier."""


class TierUnavailable(AfterworkError):
    """A tier cannot be reached, read or written."""

    tier: str | None = None


class SourceError(AfterworkError):
    """Another queue's database cannot be used, or its tables are not as expected."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The sentence for a misspelt name, with the nearest right one."""
    names = sorted(known)
    if nearest := get_close_matches(str(name).lower(), names, n=1):
        return f"Unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"Unknown {kind} {name!r}; choose from: {', '.join(names[:30]) or '(none)'}."


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turns a failed import into advice on what to install."""
    try:
        yield
    except ImportError as error:
        raise MissingDependency(f"{feature} needs the {extra!r} extra: pip install 'afterwork[{extra}]'.") from error
