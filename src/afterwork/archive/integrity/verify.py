"""Checks every segment against its header and its locators."""

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format import codec
from afterwork.archive.format.segment import index_for
from afterwork.archive.retention.index import value_bloom_for
from afterwork.model.errors import SegmentDamaged, TierUnavailable, UnsupportedFormat
from afterwork.model.record import id_of_line, lines_of
from afterwork.model.results import OnProgress, VerifyResult
from afterwork.model.segment import Segment
from afterwork.store import catalog


def verify(context: ArchiveContext, on_progress: OnProgress | None = None) -> VerifyResult:
    result, down, done = VerifyResult(), set(), 0
    total = sum(row.jobs for row in context.db.read(lambda tx: catalog.totals(tx, with_schedules=True)))
    for header in catalog.headers(context.db):
        try:
            if header.tier not in down:
                _check(context, header)
                result.segments += 1
                result.jobs += header.jobs
        except TierUnavailable as error:
            down.add(header.tier)
            result.problems.append(str(error))
        except (SegmentDamaged, UnsupportedFormat) as error:
            if context.db.read(lambda tx: catalog.versions(tx, [header.id])):  # noqa: B023
                result.problems.append(str(error))
        done += header.jobs
        if on_progress:
            on_progress(done, max(done, total))
    return result


def _check(context: ArchiveContext, header: Segment) -> None:
    plain = context.tiers.plain(header)
    if len({id_of_line(line) for line in lines_of(plain)}.difference(header.removed)) != header.jobs:
        raise codec.damaged(header, "it does not hold as many jobs as its header states")
    stored, right = context.db.read(lambda tx: catalog.index_of(tx, header.id)), index_for(header, plain)
    if stored not in (right, right._replace(value_bloom=value_bloom_for(header, plain))):
        raise codec.damaged(header, "its locators or Bloom filters do not match its jobs")
