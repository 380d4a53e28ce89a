import json
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from afterwork import App, ArchivalConfig, ArchivalPolicy, ConfigError, InvalidInput, NotMigrated
from afterwork.model.durations import parse_age
from afterwork.model.instants import to_datetime, to_micros
from servers import free_port
from support import add_finished, command, sql

DATABASE = '[database]\nurl = "sqlite:///jobs.db"\n'


def configured(text, **options):
    Path("afterwork.toml").write_text(text)
    return App(**options)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("30 days", 30 * 86400), (" 2W ", 14 * 86400), ("1.5h", 5400), ("250ms", 0.25)],
)
def test_durations(text, seconds):
    assert parse_age(text).total_seconds() == seconds


def test_years_are_never_shorter_than_the_calendars():
    for years in range(1, 30):
        longest = max(datetime(start + years, 1, 1) - datetime(start, 1, 1) for start in range(2020, 2024))
        assert parse_age(f"{years}y") == longest


@pytest.mark.parametrize(
    "text",
    [
        *("2025-03-01", "2025-3-1", "2025/03/01", "20250301", "1 March 2025", "March 1, 2025", "01-Mar-2025"),
        *("1.3.2025", "2025-03", "Mar 2025", "2025-03-01T01:00+01:00", "2025-03-01 00:00 UTC", "2025-03-01 2:00 GMT+2"),
    ],
)
def test_dates_as_people_type_them(text):
    assert to_datetime(to_micros(text)) == datetime(2025, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/03/2025", "day-first or month-first"),
        ("1 March", "no year"),
        ("2025-03-01 10:00 CST", "ambiguous zone"),
        ("7d", "must be a date"),
        ("45717", "must be a date"),
        ("2025-13-01", "must be a date"),
        ("soon", "must be a date"),
    ],
)
def test_unclear_dates_are_refused(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        to_micros(text)


def test_policy_defaults_and_should_archive():
    policy = ArchivalPolicy()
    assert (policy.completed_after.days, policy.dead_after.days, policy.delete_after) == (30, 90, None)
    assert (policy.batch_size, policy.compress, policy.enabled) == (1000, True, True)
    policy = ArchivalPolicy(completed_after="7d", failed_after="never")
    assert [policy.should_archive("completed", age=age) for age in ("5d", "7d", timedelta(days=8))] == [
        False,
        True,
        True,
    ]
    assert not policy.should_archive("failed", "100y") and not policy.should_archive("pending", "100y")
    assert not ArchivalPolicy(enabled=False).should_archive("completed", "100y")
    with pytest.raises(InvalidInput, match="0 to 9"):
        ArchivalConfig(compression_level=10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[archive]\ndelete_afer = "1d"', "'delete_afer'; did you mean 'delete_after'"),
        ("[archive]\ndelete_after = 30", "delete_after must be a number with a unit"),
        ('[archive]\narchive_after = "30"', "archive_after must be a number with a unit"),
        ('[archive.queues.a]\ncompleted_after = "-1d"', r"archive.queues.a\] completed_after must not be negative"),
        ('[archive]\ndelete_after = "6M"', "ambiguous"),
        ('[archive]\ndelete_after = "1001y"', "1000 years"),
        ('[archive]\nenabled = "false"', "true or false"),
        ("[archive]\nbatch_size = 100001", "batch_size"),
        ('[archive]\ncompression = "lz4"', "gzip, none, zstd"),
        ("[archiv]", "did you mean 'archive'"),
        ('[archive]\ntarget = "wram"\n[tiers.warm]\nurl = "sqlite:///w.db"', "did you mean 'warm'"),
        (
            '[tiers.a]\nurl = "sqlite:///a.db"\ntarget = "b"\n[tiers.b]\nurl = "sqlite:///b.db"\ntarget = "a"',
            "a -> b -> a",
        ),
        ('[queues.a]\nrate = "5"', "5/s"),
        ("[archive]\ndelete_after = 7y", "not valid TOML.*line 4"),
        ("#" * (1 << 20), "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_setting_is_refused_at_start_by_name(text, cause):
    with pytest.raises(ConfigError, match=cause):
        configured(DATABASE + text)
    run = command("archive pass")
    assert (run.code, run.err.count("\n"), Path("jobs.db").exists()) == (2, 1, False)


def test_code_overrides_the_file_key_by_key():
    text = (
        '[archive]\narchive_after = "10d"\ndead_after = "1y"\ncompression = "gzip"\n[archive.queues.q]\nbatch_size = 5'
    )
    app = configured(DATABASE + text, settings={"archive": {"failed_after": "2d"}})
    app.archive.set_policy(ArchivalPolicy(completed_after="1d"), queue="q")
    app.archive.set_config(ArchivalConfig(compression_level=1))
    policy = app.archive.get_policy("q")
    ages = [
        age.days for age in (policy.completed_after, policy.failed_after, policy.cancelled_after, policy.dead_after)
    ]
    assert (ages, policy.batch_size) == ([1, 2, 10, 366], 5)
    assert app.archive.get_config() == ArchivalConfig(compression="gzip", compression_level=1)


def test_where_the_url_comes_from(tmp_path):
    with pytest.raises(ConfigError, match="No database is set"):
        App()
    Path("etc").mkdir()
    Path("etc/other.toml").write_bytes(b"\xef\xbb\xbf[Database]\r\nURL = 'sqlite:///beside.db'\r\n")
    assert App(config="etc/other.toml").settings.url == f"sqlite:///{tmp_path}/etc/beside.db"
    os.environ["AFTERWORK_SECRET_URL"] = "sqlite:///named.db"
    assert configured('[database]\nurl_env = "AFTERWORK_SECRET_URL"').settings.url == "sqlite:///named.db"
    os.environ["AFTERWORK_DATABASE_URL"] = "sqlite:///env.db"
    assert (App().settings.url, App("sqlite:///code.db").settings.url) == ("sqlite:///env.db", "sqlite:///code.db")


@pytest.mark.parametrize(("kind", "scheme"), [("postgresql", "postgres"), ("mysql", "mariadb")])
def test_the_other_url_schemes(make_app, url, scheme):
    assert make_app(f"{scheme}:{url.partition(':')[2]}").jobs.list() == []


@pytest.mark.parametrize(
    ("url", "code", "cause"),
    [
        ("jobs.db", 2, "malformed"),
        ("redis://u:hunter2@127.0.0.1/0", 2, "not supported"),
        ("sqlite://", 2, "must name a file"),
        ("sqlite:///no/such/folder/x.db", 1, "Cannot reach"),
        ("postgresql://u:hunter2@127.0.0.1:port/x", 2, "malformed"),
        ("postgresql://u:a@hunter2@127.0.0.1/x", 2, "%40"),
        ("postgresql://u:hunter2@127.0.0.1:{port}/x?password=hunter2", 1, "Cannot reach postgresql://u@127.0.0.1"),
        ("mysql://u:hunter2@127.0.0.1:{port}/x", 1, "Cannot reach mysql://u@127.0.0.1"),
        ("mysql://u:hunter2@127.0.0.1:{port}/x?sslmod=1", 2, "sslmod"),
    ],
)
def test_a_bad_or_unreachable_url_gets_one_sentence_without_the_password(url, code, cause):
    run = command("jobs list -u", url.format(port=free_port()))
    assert (run.code, run.out, run.err.count("\n")) == (code, "", 1)
    assert cause in run.err and "hunter2" not in run.err


def test_a_missing_driver_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    monkeypatch.delitem(sys.modules, "afterwork.store.dialects.mysql", raising=False)
    assert "afterwork[mysql]" in command("jobs list -u mysql://127.0.0.1/x").err


def test_migrate_check_and_an_unmigrated_database(make_app, url, kind):
    assert command("migrate --check -u", url).code == 1
    if kind != "sqlite":
        with pytest.raises(NotMigrated, match="afterwork migrate"):
            make_app(url, migrate=False).task(lambda: None).enqueue()
    assert [command(line, "-u", url).code for line in ("migrate --check", "migrate", "migrate --check")] == [1, 0, 0]


def test_sqlite_needs_no_set_up_and_is_durable(make_app):
    app = make_app("sqlite:///new.db", migrate=False)
    app.task(lambda: None).enqueue()
    assert sql(app, "PRAGMA journal_mode") + sql(app, "PRAGMA synchronous") == [("wal",), (2,)]


def test_an_unset_tier_url_matters_only_where_the_tier_is_used():
    with configured(DATABASE + '[tiers.a]\nurl_env = "NOT_SET"') as app:
        app.task(lambda: None).enqueue()
        with pytest.raises(ConfigError, match="'NOT_SET' is not set"):
            app.archive.run_scheduled_pass()


@pytest.mark.parametrize(
    ("use", "limit"),
    [
        (lambda app, n: App(app.settings.url, max_payload_size=n), 16 << 20),
        (lambda app, n: ArchivalPolicy(batch_size=n), 100_000),
        (lambda app, n: app.worker(concurrency=n), 10_000),
        (lambda app, n: app.worker(lease=f"{2000 - n}ms"), 1000),
        (lambda app, n: app.jobs.list(where={"a": list(range(n))}), 200),
        (lambda app, n: app.jobs.list(error_contains="x" * n), 10_000),
        (lambda app, n: app.holds.add(reason="x" * n), 1000),
        (lambda app, n: app.archive.run(by="x" * n), 200),
        (lambda app, n: app.task(lambda a: None).enqueue(json.loads("[" * (n - 1) + "0" + "]" * (n - 1))), 100),
        (lambda app, n: configured((DATABASE + "#").ljust(n)), 1 << 20),
    ],
)
def test_limits_at_and_past_their_edge(sqlite_app, use, limit):
    add_finished(sqlite_app, ago="1y")
    use(sqlite_app, limit)
    with pytest.raises(InvalidInput):
        use(sqlite_app, limit + 1)
