"""Whatever the parsers are given, they answer or raise a named error."""

import gzip
import json
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from afterwork import AfterworkError, App, ArchivalConfig, InvalidInput, SegmentDamaged, UnsupportedFormat
from afterwork.archive.format import codec
from afterwork.archive.format.columns import COLUMNS
from afterwork.archive.format.segment import Stamp, seal
from afterwork.config.settings import parse_settings
from afterwork.model.durations import format_duration, parse_age, parse_rate
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.instants import to_datetime, to_micros
from afterwork.model.keys import keys_of
from afterwork.model.record import Record, encode_record
from afterwork.model.segment import MAX_SEGMENT_BYTES
from afterwork.schedules.cron import Cron
from support import AT_ONCE, peak_memory, sql

SAMPLES = Path(__file__).with_name("samples") / "v1"


def pieces(*words):
    return st.lists(st.sampled_from(words) | st.integers(0, 10**20).map(str) | st.text(max_size=2), max_size=7).map(
        "".join
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(pieces("d", "y", "h", "M", " ", ".", "-", "/", "never", "days", "1", "0"))
def test_durations_and_rates(text):
    with suppress(InvalidInput):
        age = parse_age(text)
        assert age is None or age >= timedelta()
    with suppress(InvalidInput):
        assert parse_rate(text).interval > 0


@given(st.integers(0, 10**12).map(lambda n: timedelta(milliseconds=n)))
def test_a_formatted_duration_reads_back(duration):
    assert parse_age(format_duration(duration)) == duration


@settings(max_examples=400)
@given(pieces("2025", "-", "/", ".", " ", "03", "13", "May", "T", ":", "Z", "+", "UTC", "pm", " ago", "y", "99"))
def test_dates(text):
    with suppress(InvalidInput):
        assert to_datetime(to_micros(text)).tzinfo


@given(pieces("* ", "*/", "1 ", "-", ",", "L", "#", "MON", "@daily", " ", "* * * "))
def test_cron(text):
    with suppress(InvalidInput):
        assert Cron(text, "Europe/Amsterdam").next_after(10**15) > 10**15


@given(
    st.sampled_from(["archive", "queues", "tiers", "database", "encryption"]),
    st.sampled_from(["url", "target", "queues", "rate", "delete_after", "batch_size", "keys"]),
    values,
)
def test_settings(section, key, value):
    for table in (value, {key: value}, {"name": {key: value}}):
        with suppress(InvalidInput):
            assert parse_settings([{"database": {"url": "sqlite:///x"}}, {section: table}], {}).url


@given(st.dictionaries(st.sampled_from(list(keys_of(Filter))), values, max_size=2))
def test_filters(keys):
    with suppress(InvalidInput):
        wanted = parse_filter(**keys)
        assert parse_filter(**wanted.as_keys()) == wanted


def sealed(compression):
    lines = [encode_record(Record(f"{n:036}", "q", "t", "dead", 1, Raw(b"{}"), finished_at=2)) for n in range(30)]
    return seal(lines, "q", "dead", Stamp(3, "manual", "ada"), ArchivalConfig(compression=compression))


@given(st.sampled_from(["zstd", "gzip", "none"]), st.integers(0, 10**4), st.integers(0, 30), st.binary(max_size=8))
def test_a_changed_body_is_damaged_or_reads_the_same(compression, at, cut, inserted):
    header, _, body = sealed(compression)
    at %= len(body)
    with suppress(SegmentDamaged):
        assert codec.decompress(header, body[:at] + inserted + body[at + cut :]) == codec.decompress(header, body)


@pytest.mark.parametrize("compression", ["zstd", "gzip"])
def test_an_oversized_body_is_refused_in_little_memory(compression):
    header = sealed(compression).header
    bomb = {"zstd": codec.zstd, "gzip": gzip}[compression].compress(bytes(50 << 20), 1)

    def refuse():
        for claimed in (header.original_bytes, MAX_SEGMENT_BYTES + 1):
            with pytest.raises(SegmentDamaged):
                codec.decompress(replace(header, original_bytes=claimed), bomb)

    assert peak_memory(refuse) < 2 << 20
    with pytest.raises(UnsupportedFormat, match="upgrade Afterwork"):
        codec.decompress(replace(header, format=3), bomb)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with App(f"sqlite:///{tmp_path_factory.mktemp('fuzz')}/x.db") as app:
        yield app


def import_or_refuse(app, name, content):
    """What is accepted must also be readable, archivable and exportable."""
    Path(name).write_bytes(content)
    try:
        app.jobs.import_file(name)
    except AfterworkError:
        assert app.jobs.count() == 0
        return
    jobs = app.jobs.list()
    app.archive.run(policy=AT_ONCE)
    assert app.jobs.list() == jobs and app.jobs.export("out.parquet") == app.jobs.export("out.csv") == len(jobs)
    for table in ("finished", "segments", "locators", "bodies"):
        sql(app, f"DELETE FROM afterwork_{table}")


@settings(max_examples=150)
@given(
    st.sampled_from(["export.csv", "export.jsonl", "export.parquet"]),
    st.integers(0, 10**5),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_a_damaged_import_file(target, name, at, cut, inserted):
    content = (SAMPLES / name).read_bytes()
    at %= len(content)
    import_or_refuse(target, name, content[:at] + inserted + content[at + cut :])


@settings(max_examples=300)
@given(st.sampled_from([*COLUMNS, "args", "worker", "number", "logs", "outcome", "started_at"]), values, st.booleans())
def test_an_odd_value_in_an_import(target, key, value, foreign):
    row = json.loads((SAMPLES / "export.jsonl").read_text().splitlines()[0])
    (row["attempts"][0] if key in ("number", "logs", "outcome") else row)[key] = value
    import_or_refuse(target, "row.jsonl", json.dumps(row | ({"afterwork_format": None} if foreign else {})).encode())
