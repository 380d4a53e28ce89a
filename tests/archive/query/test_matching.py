"""Search, holds and erasure agree with a naive matcher, however a value is spelt and wherever the job lies."""

import json
import random
from decimal import Decimal
from fractions import Fraction
from itertools import count as counter
from zlib import crc32

import pytest
from msgspec import Raw

from afterwork.archive.format import bloom
from afterwork.archive.query.scan import Scanner
from afterwork.model.filter import parse_filter
from afterwork.model.ids import new_id
from afterwork.model.needles import needles_for
from afterwork.model.record import Record, encode_record
from afterwork.store import catalog
from support import AT_ONCE, add_finished, folder_url, ids, passes, spread_over_tiers, sql, tiers_to

NUMBERS = [
    "0",
    "7",
    "-7",
    "10",
    "10.5",
    "0.05",
    "4711",
    "47110",
    "1111",
    "4700",
    "471.1",
    "1e16",
    "1e45",
    "1e-45",
    "9007199254740993",
]
TEXTS = [
    "José",
    "a/b",
    'say "hi"\n',
    "a\\u0041",
    "aA",
    "",
    " ",
    "😀",
    "7",
    "10.0",
    "10.50",
    "007",
    "1e1",
    "true",
    "a,b",
    "[a-c]*?",
]
WORDS = ["true", "false", "null"]
PATHS = ["a", "é", "a.b"]


def spell_number(pick, number):
    power = pick.choice([0, 0, 0, 1, -1, 2, -3, Decimal(number).adjusted()])
    text = f"{Decimal(number).scaleb(-power):f}"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    if zeros := "0" * pick.choice([0, 0, 1, 2]):
        text += zeros if "." in text else f".{zeros}"
    text = pick.choice([text, f"-{text}"]) if number == "0" else text
    return text + (pick.choice("eE") + format(power, pick.choice(["d", "+03d"])) if power else "")


def spell_text(pick, text):
    def escaped(character):
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "\\/" if character == "/" else "".join("\\u" + pick.choice([unit, unit.upper()]) for unit in units)

    rate = pick.choice([0, 0, 0.4])
    return (
        '"'
        + "".join(escaped(c) if pick.random() < rate else json.dumps(c, ensure_ascii=False)[1:-1] for c in text)
        + '"'
    )


def spell(pick, depth=0):
    def spaced(text):
        return pick.choice(["", "", " ", "\t", "\r"]) + text + pick.choice(["", "", " ", "\r"])

    chance = 0 if depth == 0 else pick.random() + depth / 10
    if chance < 0.3:
        keys = pick.sample([*PATHS, "b"], pick.randint(1, 3))
        return "{" + ",".join(f"{spaced(spell_text(pick, key))}:{spaced(spell(pick, depth + 1))}" for key in keys) + "}"
    if chance < 0.4:
        return "[" + ",".join(spaced(spell(pick, depth + 1)) for _ in range(2)) + "]"
    numbers = [spell_number(pick, pick.choice(NUMBERS)) for _ in range(3)]
    return pick.choice([*numbers, *(spell_text(pick, pick.choice(TEXTS)) for _ in range(3)), pick.choice(WORDS)])


def some_where(pick):
    def value():
        return pick.choice([spell_number(pick, pick.choice(NUMBERS)), pick.choice(TEXTS + WORDS)])

    paths = pick.sample(PATHS, pick.choice([1, 1, 1, 2]))
    return {path: [value() for _ in range(pick.choice([1, 2]) if len(paths) == 1 else 8)] for path in paths}


def naive(payload, where):
    def leaves(value, path):
        if isinstance(value, dict):
            return [leaf for key in value for leaf in leaves(value[key], [*path, key])]
        return [leaf for one in value for leaf in leaves(one, path)] if isinstance(value, list) else [(path, value)]

    def parse(text):
        return json.loads(text, parse_float=Fraction, parse_int=Fraction)

    def equal(value, text):
        if isinstance(value, Fraction):
            return text[:1] in tuple("-0123456789") and text != "007" and parse(text) == value
        return text == (value if isinstance(value, str) else json.dumps(value))

    found = leaves(parse(payload), [])
    return all(
        any(".".join(at) == path and equal(value, text) for at, value in found for text in texts)
        for path, texts in where.items()
    )


def test_no_shortcut_hides_a_match():
    pick, matches = random.Random(1), 0
    payloads = [spell(pick).encode() for _ in range(300)]
    records = [Record(new_id(), "q", "t", "completed", 0, Raw(payload)) for payload in payloads]
    blooms = [bloom.value_bloom(b"[%b]" % payload, 1) for payload in payloads]
    for where in [some_where(pick) for _ in range(200)]:
        wanted = parse_filter(where=where)
        needles, probes = needles_for(wanted), bloom.probes_for(wanted).values
        for payload, record, bits in zip(payloads, records, blooms, strict=True):
            expected = naive(payload, where)
            assert wanted.matches_contents(record) == expected, (payload, where)
            if expected:
                matches, line = matches + 1, encode_record(record)
                assert all(one.may_be_in(line) for one in needles), (payload, where)
                for one in needles:
                    found = [forms for literal, forms in one.literals.items() if literal in line]
                    assert any(not forms or any(form in line for form in forms) for forms in found), (payload, where)
                assert not needles or Scanner(None, needles)._candidates(line + b"\n") == [line], (payload, where)
                for group in probes:
                    assert any(all(bits[at % len(bits)] in passing for at, passing in one) for one in group)
    assert matches > 1000


def test_a_body_gives_every_line_that_may_match_however_common_the_needle():
    pick = random.Random(3)
    lines = [encode_record(Record(new_id(), "q", "t", "dead", 0, Raw(spell(pick)))) for _ in range(200)]
    body = b"\n".join([*lines, b""])
    for where in [some_where(pick) for _ in range(60)]:
        for needles in needles_for(parse_filter(where=where)):
            assert needles.lines_in(body) == set(filter(needles.may_be_in, lines)), where


def test_only_rows_that_may_spell_a_value_otherwise_are_searched_for_that(app):
    spellings = [b'"a/b"', b'"a\\/b"', b'"\\u0061/b"', b'"a\\nb"']
    job_ids = add_finished(app, 4, payload=lambda n: Raw(b'{"path":%b}' % spellings[n]))
    assert sql(app, "SELECT literal FROM afterwork_finished ORDER BY id") == [(1,), (None,), (None,), (1,)]
    # First as in the rows of version 1, and then falsely, which shows that the mark saves the search.
    for mark, found in (("literal", 3), ("NULL", 3), ("1", 1)):
        sql(app, f"UPDATE afterwork_finished SET literal = {mark}")
        assert ids(app.jobs.find(where={"path": "a/b"})) == job_ids[:found]


def lets_through(bits, where):
    [group] = bloom.probes_for(parse_filter(where=where)).values
    return any(all(bits[at % len(bits)] in passing for at, passing in one) for one in group)


def test_a_long_path_passes_no_more_filters_in_vain_unless_a_key_has_a_dot():
    others = [{"price": n + 0.5, "mail": f"u{n}@a.example", "n": n} for n in range(300)]
    bits = bloom.value_bloom(json.dumps(others).encode(), 300)
    short, long = (sum(lets_through(bits, {path: f"x{n}"}) for n in range(1000)) for path in ("e", "a.b.c.d.e"))
    assert short == long < 30
    for key in ("a.b", ".b", "a..b", 'a.b"c', "a.b\\", "a.b,c", 'a".b', "a.é:"):
        assert lets_through(bloom.value_bloom(json.dumps([{key: "x"}, *others]).encode(), 301), {key: "x"}), key


def index_as_version_1(app):
    """Gives each segment the filter that release 0.1.0 made: of the words as they are spelt."""
    for header in catalog.headers(app.context.db):
        text = b"".join(bytes(record.payload) for record in app.context.tiers.records(header)) + b" "
        words = set(text.translate(bytes.maketrans(b'",:{}[]', b" " * 7)).replace(b".0 ", b" ").split())
        bits = bytearray(len(words) | 1)
        for code in map(crc32, words):
            bits[code % len(bits)] |= bloom._MASKS[code >> 24]
        sql(
            app,
            f"UPDATE afterwork_segments SET value_bloom = :bits, tasks = NULL WHERE id = '{header.id}'",
            bits=bytes(bits),
        )


def test_search_holds_and_erasure_agree_with_a_naive_matcher_in_every_tier(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    pick, stored, queues = random.Random(2), {}, counter()

    def add():
        for _ in range(4):  # in queues of their own, so that segments are small, and their filters rule much out
            payloads = [spell(pick) for _ in range(8)]
            added = add_finished(app, 8, queue=f"q{next(queues)}", payload=lambda n: Raw(payloads[n]))  # noqa: B023
            stored.update(zip(added, payloads, strict=True))
        return added

    def matching(where):
        return [job_id for job_id, payload in stored.items() if naive(payload, where)]

    def check():
        found = 0
        for where in [some_where(pick) for _ in range(20)]:
            expected = matching(where)
            assert ids(app.jobs.find(where=where)) == expected, where
            erasure = app.jobs.erase(where=where, dry_run=True)
            assert (erasure.erased, erasure.complete) == (len(expected), True), where
            hold = app.holds.add(where=where, reason="case")
            archived = set(ids(app.jobs.find(archived=True))).intersection(expected)
            assert app.archive.purge(before="2200-01-01", dry_run=True).jobs_kept == len(archived), where
            app.holds.release(hold.id)
            found += len(expected)
        assert found > 20

    spread_over_tiers(app, add)
    check()
    index_as_version_1(app)
    check()
    assert app.archive.verify().ok
    passes(app)
    assert all(len(bits) % 2 == 0 for (bits,) in sql(app, "SELECT value_bloom FROM afterwork_segments"))
    check()
    erased, held = {"a": ["José", "1e1"]}, {"é": ["10.50", "4711.0", "a/b"]}
    app.holds.add(where=held, reason="case")
    app.jobs.erase(where=erased)
    assert set(ids(app.jobs.find())) == stored.keys() - (set(matching(erased)) - set(matching(held)))
    app.archive.purge(before="2200-01-01")
    assert ids(app.jobs.find()) == matching(held) != []


@pytest.mark.parametrize("stored", ['[["amount",["10"]]]', '[["amount",["10.0"]]]', '[["to",["José"]]]'])
def test_a_hold_of_version_1_keeps_what_version_1_stored(sqlite_app, stored):
    app, row = sqlite_app, {"id": new_id(), "filter": f'{{"where":{stored}}}'}
    held = add_finished(app, payload=Raw(json.dumps({"amount": 10.0, "to": "José"})))
    add_finished(app, 3, queue="other")
    app.archive.run(policy=AT_ONCE)
    index_as_version_1(app)
    sql(
        app,
        "INSERT INTO afterwork_holds (id, filter, reason, actor, created_at) VALUES (:id, :filter, '', '', 0)",
        **row,
    )
    assert app.archive.purge(before="2200-01-01").jobs_purged == 3
    assert ids(app.jobs.find()) == held


def test_what_version_1_let_through_unchecked_is_found_moved_and_erased(make_app, url):
    app = make_app(url, settings=tiers_to(folder_url()))
    odd = [b'"\xff"', b"1e999", b"[1,\r2]"]
    job_ids = add_finished(app, 3, payload=lambda n: Raw(b'{"x":%b,"employee":7}' % odd[n]))
    job_ids += add_finished(app, payload={"employee": 7, "result": 1}, result=Raw(b"{not JSON"))
    for _ in range(2):
        found = app.jobs.list(where={"employee": 7})
        assert ids(found) == job_ids
        assert [job.payload.get("x", job.result) for job in found] == ["\ufffd", "1e999", [1, 2], "{not JSON"]
        assert ids(app.jobs.find(where={"x": "10e998"})) == [job_ids[1]]
        passes(app)
    assert app.archive.verify().ok and app.archive.stats().by_tier["t1"].jobs_archived == 4
    assert app.jobs.erase(where={"employee": 7}).erased == 4


def test_the_most_values_of_the_most_digits_are_one_statement(app):
    wanted = add_finished(app, payload={"n": 123456789012345})
    for size in (200, 30):
        assert ids(app.jobs.find(where={"n": [123456789012345 + n for n in range(size)]})) == wanted
