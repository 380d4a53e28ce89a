"""Imports of other queues' tables as they are dumped, and of jobs that have run again since."""

import json
from pathlib import Path

import pytest

from support import AT_ONCE, folder_url, ids, passes, tiers_to


def load(app, text, name="in.csv", **options):
    Path(name).write_text(text)
    return app.jobs.import_file(name, **options)


@pytest.mark.parametrize(
    ("text", "columns", "statuses"),
    [
        (
            "id,name,data,state,createdon,completedon\n"
            '1,pay,"{""n"": 1}",completed,2025-01-01,2025-01-02\n'
            "2,pay,,created,2025-01-01,\n3,pay,,active,2025-01-01,\n",
            {},
            ["completed"],
        ),
        (
            "id,queue_name,task_name,args,status,scheduled_at\n"
            '1,q,pay,"{""n"": 1}",succeeded,2025-01-02\n2,q,pay,{},todo,\n3,q,pay,{},doing,\n',
            {"finished_at": "scheduled_at"},
            ["completed"],
        ),
        (
            "name,func,kwargs,started,stopped,success,id\n"
            "a-b,pay,{'n': 1},2025-01-01,2025-01-02,t,1\nc-d,pay,,2025-01-02,2025-01-03,f,2\n",
            {},
            ["completed", "failed"],
        ),
    ],
    ids=["pg-boss", "procrastinate", "django-q"],
)
def test_unfinished_rows_are_counted_and_left(sqlite_app, text, columns, statuses):
    result, jobs = load(sqlite_app, text, columns=columns), sqlite_app.jobs.list()
    assert (result.unfinished, [job.status for job in jobs]) == (text.count("\n") - 1 - len(statuses), statuses)
    assert (jobs[0].task, jobs[0].payload) == ("pay", {"n": 1})


@pytest.mark.parametrize(
    ("cell", "tags"),
    [
        ("{}", []),
        ("{a,b}", ["a", "b"]),
        (r'{"a, b","c\"d",NULL}', ["a, b", 'c"d']),
        ('["a"]', ["a"]),
        ("a, b", ["a", "b"]),
    ],
)
def test_an_array_gives_its_members_as_tags(sqlite_app, cell, tags):
    load(
        sqlite_app,
        json.dumps({"id": 1, "task": "t", "status": "ok", "finished_at": "2025-01-01", "tags": cell}),
        "in.jsonl",
    )
    assert sqlite_app.jobs.list()[0].tags[1:] == tags


@pytest.mark.parametrize("place", ["finished", "tier"])
@pytest.mark.parametrize("created", ["created_at", "other"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_job_that_was_retried_between_two_imports_is_here_once(make_app, place, created, order):
    app = make_app("sqlite:///x.db", settings=tiers_to(folder_url()))
    header = f"id,task,status,finished_at,error,result,{created}\n"
    first, second = [f"{header}7,t,failed,2025-01-02,no,1,2025-01-01\n", f"{header}7,t,ok,2025-03-04,,2,2025-01-01\n"][
        ::order
    ]
    load(app, first)
    if place == "tier":
        passes(app)
    assert (load(app, second, dry_run=True).updated, load(app, second).updated) == (1, 1)
    assert [load(app, text).already_present for text in (first, second)] == [1, 1]
    [job] = app.jobs.list()
    assert [(one.number, one.outcome, one.error, one.result) for one in job.attempts] == [
        (1, "failed", "no", 1),
        (2, "completed", None, None),
    ]
    assert (job.status, job.result, bool(job.archived)) == ("completed", 2, place == "tier")
    assert app.archive.verify().ok


def test_an_id_that_is_used_again_for_other_work_is_another_job(app):
    for n, day in enumerate(("2025-01-02", "2025-02-02")):
        load(app, f'id,task,status,finished_at,payload\n7,t,ok,{day},"{{""n"": {n}}}"\n')
    assert [job.payload for job in app.jobs.find(tag="source:7")] == [{"n": 0}, {"n": 1}]


def test_an_erased_job_does_not_come_back_by_running_again(sqlite_app):
    load(sqlite_app, "id,task,status,finished_at\nab,t,failed,2025-01-02\n")
    sqlite_app.jobs.erase(task="t")
    assert load(sqlite_app, "id,task,status,finished_at\nab,t,ok,2025-01-03\n").erased == 1


def test_what_release_1_imported_is_not_imported_again(sqlite_app):
    load(sqlite_app, "id,task,status,finished_at\n7,t,ok,2025-01-02\n")
    assert ids(sqlite_app.jobs.list()) == [
        "0194244f-d800-7650-8c87-5b0baecd718e"
    ]  # as that release made it, from the finish
    result = load(sqlite_app, "id,task,status,created_at,finished_at\n7,t,ok,2025-01-01,2025-01-02\n")
    assert (result.already_present, sqlite_app.jobs.count()) == (1, 1)


def test_a_later_export_brings_the_attempts_that_a_job_has_had_since(sqlite_app, make_app):
    job, other = sqlite_app.task(name="work")(lambda: 1).enqueue(), make_app("sqlite:///other.db")
    for _ in range(2):
        sqlite_app.run_worker(drain=True)
        sqlite_app.archive.run(policy=AT_ONCE)
        sqlite_app.jobs.export("out.jsonl")
        other.jobs.import_file("out.jsonl")
        assert other.jobs.list() == sqlite_app.jobs.list()
        sqlite_app.jobs.retry(job.id)
    assert len(other.jobs.get(job.id).attempts) == 2
