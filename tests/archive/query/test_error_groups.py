from msgspec.structs import replace

from afterwork.model.record import decode_record
from afterwork.store import finished
from support import AT_ONCE, add_finished, count, ids, sql


def met_before(app, job_ids, error):
    """Gives finished jobs an earlier attempt with this error."""
    records = [decode_record(bytes(line)) for (line,) in sql(app, "SELECT record FROM afterwork_finished")]
    changed = [replace(one, attempts=(replace(one.attempts[0], error=error), *one.attempts)) for one in records]

    def swap(tx):
        finished.remove(tx, job_ids)
        finished.add(tx, [one for one in changed if one.id in job_ids])

    app.context.db.write(swap)


def test_a_groups_key_selects_exactly_its_jobs(app):
    errors = [
        "gateway unreachable",
        "gateway unreachable now",
        "order 12345: late",
        "order 54321: lost",
        "\n x \n",
    ]
    made = [add_finished(app, n + 1, status="dead", error=error) for n, error in enumerate(errors)]
    made.append(add_finished(app, 6, status="failed", error="card stolen"))
    met_before(app, made[-1] + add_finished(app), "gateway unreachable")
    made.append(add_finished(app, 7, status="dead", task="gone"))
    app.jobs.erase(task="gone", redact=True)
    for _ in ("live", "archived"):
        assert [ids(app.jobs.list(error_group=group.key)) for group in app.jobs.group("error")] == made[::-1]
        assert app.jobs.count(error_group="gateway unreachable", status="completed") == 1
        app.archive.run(policy=AT_ONCE)
    assert app.jobs.retry_matching(error_group="gateway unreachable").retried == 1
    assert app.archive.history()[0].details == {"filter": {"error_group": "(not kept)"}}


def test_failed_after_finds_jobs_by_the_time_of_an_error(app):
    recent = add_finished(app, status="dead")
    add_finished(app, status="dead", ago="2h")
    add_finished(app)
    app.jobs.retry_matching(status="dead")
    assert ids(app.jobs.list(failed_after="1h ago")) == recent


def test_failed_after_pages_through_waiting_and_ended_jobs_alike(app):
    erred = add_finished(app, 400, status="dead", tags=lambda n: ("again",) if n % 4 else ())
    app.jobs.retry_matching(tag="again")
    assert ids(app.jobs.list(failed_after="1h ago")) == erred
    assert ids(app.jobs.list(failed_after="1h ago", newest_first=True)) == erred[::-1]
    app.jobs.cancel_matching(tag="again")
    assert count(app, "attempted") == 0
