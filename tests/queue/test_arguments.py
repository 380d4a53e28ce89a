import functools
import json
import subprocess
import sys
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from msgspec import UNSET, Raw, Struct, UnsetType
from pydantic import BaseModel, Field, RootModel
from typing_extensions import TypedDict

from afterwork import InvalidArguments
from afterwork.model.errors import OtherSignature
from afterwork.model.values import encode_value
from afterwork.queue.arguments import Arguments

BERLIN = ZoneInfo("Europe/Berlin")
T = TypeVar("T")


def arguments_for(kind):
    def work(value): ...

    work.__annotations__["value"] = kind
    return Arguments("work", work)


def send(kind, value):
    """Decodes with another instance, as a worker does."""
    return arguments_for(kind).decode(arguments_for(kind).encode({"value": value}, 1 << 20))["value"]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Kitten(Cat):
    pass


class Strict(BaseModel, strict=True, extra="forbid"):
    at: datetime
    pair: tuple[int, UUID]

    @pydantic.computed_field
    def year(self) -> int:
        return self.at.year


class Computed(BaseModel):
    n: int

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.n


class Aliased(BaseModel):
    both: int = Field(0, alias="Both")
    into: int = Field(0, validation_alias="In")
    out: int = Field(0, serialization_alias="Out")


class Patch(BaseModel):
    name: str = None
    note: str | None = None
    labels: list[str] = Field(default_factory=list)


class Event(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    note: str | None = None


class Hidden(BaseModel):
    n: int = Field(0, exclude=True)
    _private: int = 0


class Open(BaseModel, extra="allow"):
    n: int = 0


class Lenient(BaseModel, extra="ignore"):
    n: int


class Cents(BaseModel):
    amount: Annotated[int, pydantic.PlainSerializer(lambda n: f"{n}c"), pydantic.BeforeValidator(lambda n: int(n[:-1]))]


class Doubling(BaseModel):
    n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


class Box(BaseModel, Generic[T]):
    item: T


class Frozen(BaseModel, frozen=True):
    a: int
    b: int = 0


class Blob(BaseModel):
    data: bytes


@pydantic.dataclasses.dataclass
class Positive:
    n: int = Field(1, gt=0)


@pydantic.dataclasses.dataclass
class Upload:
    data: bytes


@dataclass
class Line:
    price: Decimal
    note: Any = None


@dataclass
class Discounted(Line):
    pass


@dataclass
class Home:
    pet: Cat | Dog


@dataclass(kw_only=True)
class Total:
    net: int
    gross: int = field(init=False)

    def __post_init__(self):
        self.gross = self.net + 1


@dataclass
class Growing:
    n: int

    def __post_init__(self):
        self.n += 1


@dataclass
class Seeded:
    seed: InitVar[int]


class Compact(Struct, rename="camel", omit_defaults=True, tag=True):
    first_name: str = "Ada"
    age: int | UnsetType = UNSET
    event: Event | None = None


class Row(Struct, array_like=True, tag=True):
    n: int


class Options(TypedDict):
    n: int


class Pair(NamedTuple):
    line: Line
    n: int


class Colour(Enum):
    RED = "red"


class Size(StrEnum):
    BIG = "big"


def with_private(n):
    model = Hidden()
    model._private = n
    return model


def appended():
    model = Patch(name="a")
    model.labels.append("late")
    return model


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Cat | Dog, Dog()),
        (list[Annotated[Cat | Dog, Field(discriminator="kind")]], [Dog(), Cat(lives=1)]),
        (Cat | str | None, "cat"),
        (Home, Home(Dog())),
        (Strict, Strict(at=datetime(2025, 1, 1, tzinfo=UTC), pair=(1, UUID(int=1)))),
        (Computed, Computed(n=1)),
        (Aliased, Aliased(Both=1, In=2, out=3)),
        (Patch, Patch(note=None)),
        (Patch, appended()),
        (dict[int, list[Event]], {1: [Event(), Event(note=None)]}),
        (Hidden, Hidden()),
        (Open, Open(more=[1])),
        (Cents, Cents(amount="5c")),
        (RootModel[list[Cat]], RootModel[list[Cat]]([Cat()])),
        (Box[date], Box[date](item=date(2025, 1, 1))),
        (frozenset[Frozen], frozenset({Frozen(a=1)})),
        (tuple[Blob, bytes], (Blob(data=b"abcd"), b"\xff")),
        (Positive, Positive(2)),
        (Upload, Upload(b"\xff")),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (pydantic.AwareDatetime, datetime(2025, 1, 1, tzinfo=UTC)),
        (NewType("Pet", Cat), Cat()),
        (Total, Total(net=1)),
        (Compact, Compact(event=Event())),
        (Row, Row(1)),
        (Pair, Pair(Line(Decimal("1.10")), 1)),
        (Options, {"n": 1}),
        (dict[int, set[Colour]], {1: {Colour.RED}}),
        (int | float, 1.0),
        (Decimal, Decimal("NaN")),
        (datetime, datetime(2025, 1, 1)),
    ],
)
def test_a_value_arrives_equal(kind, value):
    arrived = send(kind, value)
    assert repr(arrived).replace("TzInfo(0)", "datetime.timezone.utc") == repr(value)
    unset_left_out = functools.partial(msgspec.to_builtins, enc_hook=lambda one: getattr(one, "model_fields_set", ""))
    assert unset_left_out(arrived) == unset_left_out(value)


@pytest.mark.parametrize("fold", [0, 1])
def test_a_datetime_keeps_its_instant_and_offset_in_the_hour_that_repeats(fold):
    at = datetime(2025, 10, 26, 2, 30, tzinfo=BERLIN, fold=fold)
    assert send(datetime, at).isoformat() == at.isoformat()


@pytest.mark.parametrize(
    ("kind", "value", "arrives"),
    [
        (date, "2025-03-01", date(2025, 3, 1)),
        (Decimal, 5, Decimal(5)),
        (float, 3, 3.0),
        (str, UUID(int=1), str(UUID(int=1))),
        (str, Path("/a"), "/a"),
        (str, Colour.RED, "red"),
        (Any, Size.BIG, "big"),
        (Any, (1, 2), [1, 2]),
        (set[int], [1], {1}),
        (list[int], {1}, [1]),
        (dict[int, int], {"1": 2}, {1: 2}),
        (Line, {"price": Decimal(1)}, Line(Decimal(1))),
        (Cat | Dog, {"kind": "dog"}, Dog(kind="dog")),
        (Aliased, {"Both": 1}, Aliased(Both=1)),
        (Lenient, {"n": 1, "other": 2}, Lenient(n=1)),
        (Box[int], Box(item=1), Box[int](item=1)),
        (Positive, {}, Positive(1)),
        (RootModel[list[date]], [date(2025, 1, 1)], RootModel[list[date]]([date(2025, 1, 1)])),
    ],
)
def test_an_annotation_converts_what_loses_nothing(kind, value, arrives):
    assert repr(send(kind, value)) == repr(arrives)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (Cat, Kitten(), "from Kitten to Cat"),
        (Cat | Dog, Kitten(), "from Kitten to Cat"),
        (list[Line], [Discounted(Decimal(1))], "`value.0` would arrive changed, from Discounted to Line"),
        (Hidden, Hidden(n=1), "`value.n` would arrive changed"),
        (Hidden, with_private(1), "_private"),
        (Doubling, Doubling(n=1), "`value.n` would arrive changed"),
        (Growing, Growing(1), "`value.n` would arrive changed"),
        (Open, Open(more=date(2025, 1, 1)), "from date to str"),
        (Box[float], Box[float](item=float("nan")), "NaN"),
        (Blob, {"data": b"abc"}, "would arrive changed"),
        (Line, Line(Decimal(1), note=(1,)), "from tuple to list"),
        (Line, {"price": "1", "typo": 2}, "unknown field `value.typo`"),
        (Positive, {"n": 0}, "greater than 0"),
        (Seeded, Seeded(1), "do not fit JSON"),
        (dict[str, Any], Cat(), "from Cat to dict"),
        (dict[str, int], {1: 2}, "other keys"),
        (Any, {1: 2, "1": 3}, "two keys"),
        (Any, {1}, "from set to list"),
        (Any, Colour.RED, "from Colour to str"),
        (Any, Decimal(1), "from Decimal to str"),
        (str, b"abc", "from bytes to str"),
        (float, 2**53 + 1, "from int to float"),
        (datetime, datetime(2025, 10, 26, 2, 30, fold=1), "would arrive changed"),
        (list[datetime], [datetime(2025, 10, 26, 2, 30, fold=1)], "would arrive changed"),
        (datetime, datetime(1890, 1, 1, tzinfo=timezone(timedelta(seconds=3208))), "would arrive changed"),
        (time, time(9, tzinfo=BERLIN), "would arrive changed"),
        (int, Raw(b'1,"value":2'), "not valid JSON"),
        (Any, Raw(b"0.12345678901234567890123"), "from Decimal to float"),
    ],
)
def test_what_would_change_is_refused(kind, value, cause):
    with pytest.raises(InvalidArguments, match=cause):
        send(kind, value)


def test_a_stored_payload_can_be_enqueued_again():
    arguments = arguments_for(Event)
    payload = arguments.encode({"value": Event()}, 1000)
    assert json.loads(payload)["@unset"] == {"value": ["id", "note"]}
    assert arguments.encode(json.loads(payload), 1000) == payload


def test_variable_arguments_take_unions_of_models():
    def work(*pets: Cat | Dog, **named: Cat | Dog): ...

    arguments = Arguments("work", work)
    args, kwargs = arguments.bind(arguments.encode(arguments.by_name([Dog(), Cat()], {"rex": Dog()}), 1000))
    assert (args, kwargs, kwargs["rex"].model_fields_set) == ([Dog(), Cat()], {"rex": Dog()}, set())


@pytest.mark.parametrize(
    ("kind", "stored", "value"),
    [
        (Computed, b'{"n":1,"double":2}', Computed(n=1)),
        (Aliased, b'{"Both":1,"into":2,"Out":0}', Aliased(Both=1, In=2)),
        (Upload, b'{"data":"YWJj"}', Upload(b"abc")),
        (Positive, b'{"n":2}', Positive(2)),
        (tuple[Blob, bytes], b'[{"data":"YWJj"},"YWJj"]', (Blob(data=b"YWJj"), b"abc")),
        (Raw, b'{"a": 1}', Raw(b'{"a": 1}')),
    ],
)
def test_what_the_first_release_stored_still_decodes(kind, stored, value):
    assert arguments_for(kind).decode(b'{"value":%s}' % stored) == {"value": value}


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        (int, {"value": 1, "new": 2}),
        (int, {}),
        (Line, {"value": {}}),
        (list[Line], {"value": [{"price": "1"}, {"price": "1", "new": 2}]}),
        (dict[int, Pair], {"value": {"1": [{"price": "1", "new": 2}, 1]}}),
        (Compact, {"value": {"type": "Compact", "event": {"new": 2}}}),
        (Row, {"value": ["Row", 1, 2]}),
        (Options, {"value": {"n": 1, "new": 2}}),
        (Computed, {"value": {}}),
        (Cat | Dog, {"value": {"kind": "dog", "new": 2}}),
        (RootModel[list[Cat]], {"value": [{"new": 2}]}),
        (Positive, {"value": {"new": 2}}),
        (Strict, {"value": {"at": "2025-01-01T00:00:00", "pair": [1, str(UUID(int=1))], "new": 2}}),
    ],
)
def test_a_payload_for_another_version_of_the_task_is_told_apart(kind, payload):
    with pytest.raises(OtherSignature):
        arguments_for(kind).bind(json.dumps(payload).encode())


@pytest.mark.parametrize(("kind", "payload"), [(int, b'{"value":"1"}'), (Cat, b'{"value":{"lives":"many"}}')])
def test_a_bad_value_is_not_taken_for_another_version(kind, payload):
    with pytest.raises(InvalidArguments) as caught:
        arguments_for(kind).bind(payload)
    assert not isinstance(caught.value, OtherSignature)


def charge(account, on: "date", client: Path | range = range(1)):
    return account, on


class Charger:
    def __call__(self, on: "date"):
        return "a", on


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(charge, "a"),
        functools.partial(charge, "a", client=range(2)),
        functools.update_wrapper(functools.partial(charge, "a"), charge),
        Charger(),
        functools.partial(Charger()),
    ],
)
def test_partials_and_callable_objects_have_their_annotations_read(function):
    arguments = Arguments("charge", function)
    args, kwargs = arguments.bind(arguments.encode(arguments.by_name([date(2025, 1, 1)], {}), 1000))
    assert function(*args, **kwargs) == ("a", date(2025, 1, 1))


def test_raw_json_is_stored_in_one_spelling_with_all_its_digits():
    raw = Raw(b'{"to": "Jos\\u00e9\\/",\n "n": [1.50, 1E2, 123456789012345678901234567890, 0.12345678901234567890123]}')
    compact = '{"to":"José/","n":[1.5,100.0,123456789012345678901234567890,0.12345678901234567890123]}'.encode()
    assert encode_value(raw, "", 1000) == compact == bytes(send(Raw, raw))
    assert encode_value([Line(Decimal(1), raw)], "", 1000) == b'[{"price":"1","note":%s}]' % compact
    assert send(Any, Raw(b'{"a": 1}')) == {"a": 1}


@pytest.mark.parametrize(
    "value",
    [Raw(b"<html>"), Raw(), Raw(b'"\xff"'), Raw(b"1e999"), [Raw(b"[1"), Raw(b"2]")], Raw(b"[" * 101 + b"]" * 101)],
)
def test_raw_bytes_that_could_not_be_read_back_are_refused(value):
    with pytest.raises(InvalidArguments, match=r"not valid JSON|deeper than 100"):
        encode_value(value, "", 1000)


def test_a_result_that_is_not_json_fails_its_job_alone(sqlite_app):
    @sqlite_app.task
    def fetch(body: str):
        return Raw(body.encode())

    fetch.enqueue_many([{"body": "<html>"}, {"body": "[1, 2]"}])
    sqlite_app.run_worker(drain=True)
    assert [(job.status, job.result) for job in sqlite_app.jobs.list()] == [("failed", None), ("completed", [1, 2])]


def test_pydantic_is_not_imported_for_those_who_do_not_use_it():
    program = """
import dataclasses, pathlib, sys
from afterwork.queue.arguments import Arguments
Line = dataclasses.make_dataclass("Line", [("file", pathlib.Path)])
def work(line: Line): ...
Arguments("work", work).encode({"line": Line(pathlib.Path("a"))}, 1000)
assert not [name for name in sys.modules if "pydantic" in name.split(".")[0]]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
