"""Encrypts the history that arrives for a task with `encrypt=True`."""

from collections.abc import Iterable

from afterwork.context import Context
from afterwork.model.errors import MissingKey
from afterwork.model.record import Record, decode_record
from afterwork.store import finished


def require_key(context: Context, tasks: Iterable[str]) -> None:
    """For the tasks of jobs that arrive in the clear."""
    if context.encrypted_tasks and not context.keyring.ids and (names := context.encrypted_tasks.intersection(tasks)):
        raise MissingKey(f"The jobs of {min(names)} are encrypted here, which needs a key; set AFTERWORK_KEYS.")


def encrypted_if_due(context: Context, record: Record, *forms: Record | None) -> Record:
    """It is also due if any other form of the job was encrypted."""
    is_due = record.task in context.encrypted_tasks or any(form and form.key_id for form in forms)
    return context.keyring.encrypt(record) if is_due and not (record.key_id or record.redacted) else record


def encrypted_row(context: Context, row: finished.Row) -> finished.Row:
    if row[finished.TASK] not in context.encrypted_tasks or row[finished.KEY_ID]:
        return row
    return finished.to_rows([encrypted_if_due(context, decode_record(row[-1]))])[0]
