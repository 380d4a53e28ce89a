"""Imports of other queues' tables as they are dumped, and of jobs that have run again since."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterwork import InvalidInput
from afterwork.model.ids import retimed
from afterwork.model.instants import to_micros
from afterwork.model.reprs import read_repr
from afterwork.transfer import cells, files, plain_json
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


NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.0{0,6}[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?", fullmatch=True)
TEXTS = st.text("aé'\"\\/\n (,)None.01e:", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS | st.decimals(0, 9) | st.uuids(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(TEXTS | st.integers(), inner, max_size=3)
    ),
    max_leaves=4,
)


@given(NUMBERS | st.builds(json.dumps, TEXTS, ensure_ascii=st.booleans()))
def test_an_object_is_passed_on_as_text_only_if_decoding_would_change_nothing(value):
    text = f'{{"a": [1, {value}]}}'
    assert plain_json.objects([text])[0] in (None, cells.encode(cells.decode(text)))


@given(VALUES)
def test_the_quick_way_reads_a_repr_as_the_thorough_one_does(value):
    text = repr({"a": value})
    expected = cells.encode(read_repr(text))
    assert cells.encode(cells.arguments(json.dumps(text))) == expected
    assert plain_json.objects([json.dumps(text)])[0] in (None, expected)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_file_reads_alike_wherever_its_blocks_end(make_app, monkeypatch, suffix):
    payloads = [{"n": 1}, {"n": "é\u2028\r\n"}, "{'n': 1.50}", {"n": 2.5}, None, [1], {"n": {"...": "..."}}] * 2
    rows = [
        {"id": n, "task": "t", "status": "ok", "ended_at": "2025-01-01", "payload": one}
        for n, one in enumerate(payloads)
    ]
    as_text = json.JSONEncoder(ensure_ascii=False, indent=1).encode
    with open(f"in.{suffix}", "w", newline="") as file:
        if suffix == "jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
        else:
            lines = ([*[*row.values()][:-1], as_text(row["payload"])] for row in rows)
            csv.writer(file).writerows([rows[0], *lines])
    read = []
    for size in (10**6, 1, 150):
        monkeypatch.setattr(files, "_BLOCK_CHARACTERS", size)
        app = make_app(f"sqlite:///{size}.db")
        read.append((app.jobs.import_file(f"in.{suffix}"), app.jobs.list()))
    assert read[0] == read[1] == read[2] and (read[0][0].imported, read[0][0].unparsed) == (14, 2)


def test_a_dump_lists_earlier_attempts_whatever_the_case_of_its_header(sqlite_app):
    header = "id,state,queue,worker,attempt,args,tags,errors,attempted_by,inserted_at,attempted_at,cancelled_at,"
    row = '2,discarded,q,Pay,2,{},{},"[{""at"": ""2025-03-15T09:00:01Z"", ""error"": ""no"", ""attempt"": 1}]",{n1},'
    load(sqlite_app, f"{header.upper()}completed_at,discarded_at\n{row}2025-03-15,2025-03-16,,,2025-03-17\n")
    assert [(one.worker, one.error) for one in sqlite_app.jobs.list()[0].attempts] == [("unknown", "no"), ("n1", None)]


def test_the_order_of_its_keys_does_not_make_a_job_another(sqlite_app):
    for day, payload in (("2025-01-02", {"a": 1, "b": 2}), ("2025-01-03", {"b": 2, "a": 1})):
        row = {"id": 7, "task": "t", "status": "failed", "finished_at": day, "payload": payload}
        load(sqlite_app, json.dumps(row), "in.jsonl")
    assert [len(job.attempts) for job in sqlite_app.jobs.find()] == [2]


@pytest.mark.parametrize("order", [("dump.csv", "old.jsonl"), ("old.jsonl", "dump.csv"), ("old.jsonl", "new.jsonl")])
def test_a_job_is_here_once_whichever_release_gave_it_its_id(make_app, order):
    Path("dump.csv").write_text(
        "id,task,status,created_at,finished_at\n7,pay,ok,2025-03-14 09:00:00,2025-03-14 10:00:00"
    )
    first, app = make_app("sqlite:///first.db"), make_app("sqlite:///second.db")
    first.jobs.import_file("dump.csv"), first.jobs.export("new.jsonl")
    [job] = first.jobs.list()
    by_finish = retimed(str(job.id), to_micros(job.finished_at))  # as 0.1.0 made it
    Path("old.jsonl").write_text(Path("new.jsonl").read_text().replace(str(job.id), by_finish))
    assert [app.jobs.import_file(name).imported for name in order] == [1, 0]


@pytest.mark.parametrize(
    ("value", "read"),
    [
        ('{"__type__": "decimal", "__value__": "1.50"}', "1.50"),
        ('{"__type__": "uuid", "__value__": {"hex": "x"}}', {"__type__": "uuid", "__value__": {"hex": "x"}}),
        ("9" * 5000, None),
        ('"\\ud800"', None),
        ("[" * 600 + "]" * 600, None),
    ],
    ids=["typed", "mistyped", "long", "surrogate", "deep"],
)
def test_a_payload_reads_alike_in_the_first_block_and_in_later_ones(sqlite_app, monkeypatch, value, read):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 1)
    line = '{"id": %d, "task": "t", "status": "ok", "finished_at": "2025-01-01", "payload": {"v": %s}}\n'
    for number, text in enumerate((line % (1, value), line % (2, 0) + line % (3, value)), 1):
        if read is None:
            with pytest.raises(InvalidInput, match=f"line {number}"):
                load(sqlite_app, text, "in.jsonl")
        else:
            load(sqlite_app, text, "in.jsonl")
            assert sqlite_app.jobs.list(tag=f"source:{2 * number - 1}")[0].payload == {"v": read}


def test_a_hexadecimal_value_is_read_whatever_stands_above_it(sqlite_app):
    values = ["plain", "\\x" + b'{"n": 1}'.hex(), "\\xyz"]
    rows = [f"{n},pay,completed,2025-01-0{n},{value}" for n, value in enumerate(values, 1)]
    load(sqlite_app, "\n".join(["id,task,status,finished_at,result", *rows]))
    assert [sqlite_app.jobs.list(tag=f"source:{n}")[0].result for n in (1, 2, 3)] == ["plain", {"n": 1}, "\\xyz"]


@pytest.mark.parametrize(
    ("output", "error", "traceback"),
    [
        ({"name": "TypeError", "message": "no", "stack": "TypeError: no\n    at pay"}, "TypeError: no", "at pay"),
        ({"value": {"message": "job timed out"}}, "job timed out", ""),
        ({"value": "declined"}, "declined", ""),
        ({"code": 402}, None, ""),
        ({"name": "CastError", "message": "no id", "value": "abc", "stack": "at cast"}, "CastError: no id", "at cast"),
        ({"name": "AggregateError", "message": "", "stack": "AggregateError\n    at net"}, "AggregateError", "at net"),
        ({"message": ["no email", "no age"], "stack": ["at a", "at b"]}, "no email, no age", "at a\nat b"),
        ({"name": "Ada"}, None, ""),
    ],
)
def test_an_error_that_pg_boss_keeps_as_the_output_is_the_jobs_error(sqlite_app, output, error, traceback):
    row = {"name": "pay", "completed_on": "2025-01-02", "output": output}
    rows = [row | {"id": state, "state": state} for state in ("failed", "completed", "cancelled")]
    load(sqlite_app, "\n".join(map(json.dumps, rows)), "in.jsonl")
    assert [job.error for job in sqlite_app.jobs.find(status="cancelled")] == [None]
    [failed], [completed] = (sqlite_app.jobs.list(status=status) for status in ("failed", "completed"))
    assert (failed.error, failed.result, completed.error, completed.result) == (error, output, None, output)
    assert (failed.attempts[0].traceback or "").endswith(traceback)


def test_a_later_export_adds_the_run_that_gave_a_jobs_arguments_their_names(sqlite_app, make_app):
    sqlite_app.task(name="pay")(lambda n: n)
    row = {"id": 1, "task": "pay", "status": "failed", "finished_at": "2025-01-02 03:04:05.678901", "args": [7]}
    load(sqlite_app, json.dumps(row), "in.jsonl")
    sqlite_app.jobs.export("first.jsonl")
    sqlite_app.jobs.retry_matching(task="pay"), sqlite_app.run_worker(drain=True)
    sqlite_app.jobs.export("second.jsonl")
    other = make_app("sqlite:///other.db")
    assert (other.jobs.import_file("first.jsonl").imported, other.jobs.import_file("second.jsonl").updated) == (1, 1)
    assert [(job.payload, job.result) for job in other.jobs.find()] == [({"n": 7}, 7)]
