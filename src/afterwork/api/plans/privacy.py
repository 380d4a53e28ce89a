"""A plan keeps its filter only while that is needed, and encrypted if it may quote an encrypted job."""

from contextlib import suppress
from functools import partial

import msgspec

from afterwork.api.plans.members import member_ids
from afterwork.api.plans.stored import CONFIRMABLE, KEPT, Details, details_of
from afterwork.context import Context
from afterwork.model.errors import MissingKey
from afterwork.model.filter import Filter
from afterwork.model.keyring import Keyring
from afterwork.model.record import Record, decode_record, encode_record
from afterwork.store import lookup, plans
from afterwork.store.plans import Phase, PlanRow
from afterwork.store.transaction import Tx


def seal(keyring: Keyring, plan_id: str, wanted: Filter) -> bytes:
    """As the payload of a record, so that it is encrypted as a job's is."""
    record = Record(plan_id, "", "", "", 0, msgspec.Raw(msgspec.json.encode(wanted)))
    return encode_record(keyring.encrypt(record) if keyring.ids and wanted.reads_contents else record)


def unseal(keyring: Keyring, row: PlanRow) -> Filter | None:
    if row.filter is None:
        return None
    try:
        return msgspec.json.decode(keyring.decrypt(decode_record(row.filter)).payload, type=Filter)
    except MissingKey:
        raise MissingKey(f"The filter of plan {row.id} is encrypted with a key that is not set here.") from None


def kept_for(details: Details, sealed: bytes | None) -> int:
    """How long work that is left undone keeps its filter. Whom an erasure was about must not linger in the clear."""
    in_the_clear = sealed is not None and decode_record(sealed).key_id is None
    return CONFIRMABLE if details.kind == "erase" and details.has_values and in_the_clear else KEPT


def values_of(wanted: Filter) -> set[str]:
    texts = [*wanted.tag, *(text for _, texts in wanted.where for text in texts)]
    return {*texts, *filter(None, (wanted.error_contains, wanted.error_group))}


def forget_erased(context: Context, erased: Filter, but: str | None) -> None:
    """Takes the filter from every plan that may be about what was just erased. It can then not be confirmed."""
    for row in context.db.read(plans.usable):
        if row.id != but and details_of(row).has_values and _may_name(context, row, erased):
            context.db.write(partial(_forget, plan_id=row.id))


def _forget(tx: Tx, plan_id: str) -> None:
    if (row := plans.get(tx, plan_id, lock=True)) and row.phase == Phase.RUNNING:
        # It still reads its list of jobs, and drops that when it ends.
        plans.change(tx, plan_id, filter=None, usable_until=0)
    else:
        plans.forget(tx, plan_id)


def _may_name(context: Context, row: PlanRow, erased: Filter) -> bool:
    with suppress(MissingKey):
        wanted = unseal(context.keyring, row)
        if wanted is not None and not values_of(wanted) & values_of(erased):
            return any(context.db.read(partial(lookup.erased_among, ids=ids)) for ids in member_ids(context, row.id))
    return True
