"""Makes checkpoints, and the manifests of exports. Nothing is signed that differs from the ledger."""

from collections.abc import Sequence

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.removal import unlisted
from afterwork.archive.integrity.audit import audit
from afterwork.archive.integrity.replay import Replay
from afterwork.archive.query.get import Hit
from afterwork.model.checkpoint import Checkpoint
from afterwork.model.errors import VerificationFailed
from afterwork.model.filter import Filter
from afterwork.model.instants import to_datetime
from afterwork.model.ledger import Head, listed
from afterwork.model.signing import signer_for
from afterwork.store import catalog, ledger
from afterwork.store.database import Database


def make_checkpoint(context: ArchiveContext) -> Checkpoint:
    database = context.db
    database.require_queue("make a checkpoint")
    context.tiers.sync()
    head = _audited(database, Replay(), "checkpoint")
    jobs = sum(row.jobs for row in database.read(catalog.totals))
    context.tiers.sync()  # so that a restored database can get every entry up to this one back
    return _checkpoint(database, head, jobs=jobs)


class Manifest:
    """Follows an export, and vouches for the segments that it read."""

    def __init__(self, database: Database, wanted: Filter, by: str) -> None:
        self._database = database
        self._about = {"filter": msgspec.json.encode(wanted.as_keys()).decode(), "by": _one_line(by)}
        self._digests: dict[str, str] = {}
        self._jobs = self._archived = 0

    def note(self, hits: Sequence[Hit]) -> None:
        self._jobs += len(hits)
        self._archived += sum(hit.segment is not None for hit in hits)
        headers = {hit.segment.id: hit.segment for hit in hits if hit.segment}.values()
        if new := [one for one in headers if self._digests.get(one.id) != listed(one).digest]:
            for header in self._database.read(lambda tx: ledger.unlisted(tx, new)):
                raise unlisted(header)
            if any(self._digests.setdefault(one.id, listed(one).digest) != listed(one).digest for one in new):
                raise VerificationFailed("A segment changed while it was exported; run the export again.")

    def finish(self, name: str, sha256: str) -> Checkpoint:
        database = self._database
        head = database.read(ledger.head)
        if head.number and signer_for(database.signing_key):
            # Each entry was read alone, and could have been put there for that moment.
            replay = Replay()
            head = _audited(database, replay, "export")
            for segment_id, _ in self._digests.items() - replay.digests.items():
                raise VerificationFailed(f"Segment {segment_id} is not as the ledger lists it, so there is no export.")
        counts = {"jobs": self._jobs, "archived": self._archived}
        return _checkpoint(database, head, file=_one_line(name), sha256=sha256, **counts, **self._about)


def _audited(database: Database, replay: Replay, what: str) -> Head:
    for problem in audit(database, replay):
        raise VerificationFailed(f"There is no {what}, because `afterwork archive verify` fails: {problem}")
    return replay.head


def _checkpoint(database: Database, head: Head, **more: object) -> Checkpoint:
    at = f"{to_datetime(database.now()):%Y-%m-%dT%H:%M:%SZ}"
    fields = {"database": database.identity.name, "at": at, "entry": head.number, "hash": head.hash or "none"}
    return msgspec.convert(fields | more, Checkpoint).signed_by(signer_for(database.signing_key))


def _one_line(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())
