from sqlalchemy import event

from afterwork import ArchivalPolicy
from afterwork.archive.deletion.purge import Purge
from support import add_finished


def test_a_purge_takes_as_many_statements_for_forty_segments_as_for_four(sqlite_app):
    app, statements, counts = sqlite_app, [], []
    event.listen(app.context.db.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    for segments in (4, 40):
        add_finished(app, segments)
        app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=1))
        statements.clear()
        assert app.archive.purge(before="2200-01-01").jobs_purged == segments
        counts.append(sum("afterwork_ledger" in one for one in statements))
    assert 0 < counts[1] <= counts[0]


def test_a_purge_that_must_open_its_segments_can_be_stopped_between_them(sqlite_app):
    app = sqlite_app
    for _ in range(3):
        add_finished(app, 2, tags=lambda n: (f"n:{n}",))
        app.archive.run(policy=ArchivalPolicy(archive_after="0s"))
    app.holds.add(tag="n:0", reason="dispute")
    purge = Purge(app.context, app.context.operation("purge", "ada"))
    assert purge.run(lambda _: 1 << 62, should_stop=lambda: purge.result.jobs_purged > 0).jobs_purged == 1
