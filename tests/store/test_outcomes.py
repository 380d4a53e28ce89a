"""A batch of outcomes goes from the queue's table to that of finished jobs, whole or not at all."""

import pytest

from afterwork.model.record import AttemptRecord, decode_record
from afterwork.queue.lifecycle import Release, add_attempt, end_claims
from afterwork.store.dialects import postgres
from proxy import Proxy
from support import count, sql

# Each means something in the text of an array.
NAMES = ["NULL", "null", "a,b", "{a}", 'say "a"', "back\\slash", "%s %(id)s", "größe 🎉", "a b", "'"]


def ran(app, tokens):
    """Claims the jobs under these tokens in turn, and completes each in memory."""
    releases = []
    for place, (line,) in enumerate(sql(app, "SELECT record FROM afterwork_jobs ORDER BY id")):
        record, token = decode_record(bytes(line)), tokens[place % len(tokens)]
        sql(app, "UPDATE afterwork_jobs SET state = 2, claim_token = :token WHERE id = :id", token=token, id=record.id)
        add_attempt(record, AttemptRecord(1, "worker", record.created_at, record.created_at + place, "completed"))
        releases.append(Release(token, record))
    return releases


@pytest.mark.parametrize("names", [NAMES, NAMES[:4], NAMES[6:]], ids=["escaped", "keywords", "plain"])
@pytest.mark.parametrize("most_bytes", [postgres._MOST_ARRAY_BYTES, 100])
def test_each_row_gets_its_own_columns_whatever_the_names_hold(app, monkeypatch, names, most_bytes):
    monkeypatch.setattr(postgres, "_MOST_ARRAY_BYTES", most_bytes)
    for name in names:
        app.task(name=name, queue=name.strip("{}"))(lambda text: None).enqueue(name)
    releases = ran(app, [1, 1 << 62])
    assert not end_claims(app.context.db, releases).refused
    stored = sql(app, "SELECT queue, task, key_id, finished_at, record FROM afterwork_finished ORDER BY id")
    assert [(*row[:4], decode_record(bytes(row[4]))) for row in stored] == [
        (name.strip("{}"), name, None, one.record.finished_at, one.record)
        for name, one in zip(names, releases, strict=True)
    ]
    assert count(app, "jobs") == 0


def test_a_token_of_the_same_batch_does_not_stand_in_for_a_lost_one(app):
    app.task(name="work")(lambda: None).enqueue_many([{}] * 4)
    stale, *others = ran(app, [1, 2])
    sql(app, "UPDATE afterwork_jobs SET claim_token = 2 WHERE id = :id", id=stale.record.id)
    assert end_claims(app.context.db, [stale, *others]).refused == [stale]
    assert (sql(app, "SELECT claim_token FROM afterwork_jobs"), count(app, "finished")) == ([(2,)], 3)


def test_postgresql_takes_two_round_trips(make_app, new_database):
    app = make_app(url := new_database("postgresql"))
    app.task(name="work")(lambda: None).enqueue_many([{}] * 12)
    releases = ran(app, [1, 2])
    with Proxy(url) as proxy, make_app(proxy.url) as far:
        far.context.db.workers.add("worker")  # so that it does not check the version meanwhile
        end_claims(far.context.db, releases[:6])
        proxy.requests = 0
        end_claims(far.context.db, releases[6:])
        assert (proxy.requests, count(app, "finished")) == (2, 12)
