"""Makes up classes and their values: each value arrives equal, or is refused."""

import dataclasses
import itertools
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import msgspec
import pydantic
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from afterwork import InvalidArguments
from afterwork.queue.arguments import Arguments


class Colour(Enum):
    RED = "red"
    BLUE = 2


class Kind(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    has_secret: bool = False


Shade = Enum("Shade", {"DARK": "dark", "LIGHT": "light"})
TEXT = st.text(max_size=4)
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30))])
ORDINARY = [
    Kind(int, st.integers()),
    Kind(str, TEXT),
    Kind(bool, st.booleans()),
    Kind(float, st.floats(allow_nan=False, allow_infinity=False)),
    Kind(Decimal, st.decimals(-(10**20), 10**20, places=3)),
    Kind(date, st.dates()),
    Kind(
        datetime,
        st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=ZONES).map(lambda at: at.replace(fold=0)),
    ),
    Kind(timedelta, st.timedeltas(timedelta(days=-999), timedelta(days=999))),
    Kind(UUID, st.uuids()),
    Kind(bytes, TEXT.map(str.encode)),
    Kind(Shade, st.sampled_from(Shade)),
    Kind(frozenset[int], st.frozensets(st.integers(), max_size=3)),
    Kind(PurePosixPath, st.just(PurePosixPath("/a/b"))),
    Kind(pydantic.SecretStr, TEXT.map(pydantic.SecretStr), has_secret=True),
]
AWKWARD = [
    Kind(float, st.floats()),
    Kind(bytes, st.binary(max_size=4)),
    Kind(datetime, st.datetimes(timezones=st.none() | st.timezones())),
    Kind(Colour, st.sampled_from(Colour)),
    Kind(Any, st.one_of(*(kind.values for kind in ORDINARY[:-1]), st.dictionaries(st.integers(), TEXT, max_size=1))),
    Kind(str | date, st.dates() | st.dates().map(str)),
    Kind(int | float, st.integers() | st.floats()),
]
NUMBERS = itertools.count()


def always(value):
    return lambda: value


def some(draw, **options):
    return {name: value for name, value in options.items() if draw(st.booleans())}


@st.composite
def kinds(draw, awkward, depth=2, in_pydantic=False):
    # Pydantic cannot hold a Struct.
    makers = [model, model, pydantic_dataclass, dataclass, container] + ([] if in_pydantic else [struct])
    if depth == 0 or (depth < 2 and draw(st.booleans())):
        return draw(st.sampled_from(ORDINARY + AWKWARD * awkward))
    maker = draw(st.sampled_from(makers))
    inner = kinds(awkward, depth - 1, in_pydantic or maker in (model, pydantic_dataclass))
    return maker(draw, draw(st.lists(inner, min_size=1, max_size=1 if maker is container else 3)), awkward)


def container(draw, parts, awkward):
    (item,) = parts
    annotation, values = draw(
        st.sampled_from(
            [
                (list[item.annotation], st.lists(item.values, max_size=2)),
                (tuple[item.annotation, int], st.tuples(item.values, st.integers())),
                (dict[int, item.annotation], st.dictionaries(st.integers(), item.values, max_size=2)),
                (dict[str, item.annotation], st.dictionaries(TEXT, item.values, max_size=2)),
                (item.annotation | None, st.none() | item.values),
            ]
        )
    )
    return item._replace(annotation=annotation, values=values)


def instances(draw, cls, parts, required, optional, awkward):
    made = type("Child", (cls,), {}) if awkward and draw(st.integers(0, 7)) == 7 else cls
    arguments = st.fixed_dictionaries(required, optional=optional)

    def build(given):
        try:
            return made(**given)
        except pydantic.ValidationError:  # the class itself will not have it
            reject()

    return Kind(cls, arguments.map(build), has_secret=any(part.has_secret for part in parts))


def model(draw, parts, awkward):
    fields, required, optional = {}, {}, {}
    for number, part in enumerate(parts):
        name, annotation = f"field_{number}", part.annotation
        alias = draw(st.sampled_from([None, "alias", "validation_alias", "serialization_alias"]))
        options = {alias: f"Other{number}"} if alias else {}
        if has_default := draw(st.booleans()):
            default = draw(part.values)
            options |= draw(st.sampled_from([{"default": default}, {"default_factory": always(default)}]))
        if awkward:
            options |= some(draw, exclude=True) if has_default else {}
            if annotation is int and draw(st.booleans()):
                annotation = Annotated[int, pydantic.PlainSerializer(abs)]
        fields[name] = annotation, pydantic.Field(**options)
        key = options.get("alias") or options.get("validation_alias") or name
        (optional if has_default else required)[key] = part.values
    name = f"Model{next(NUMBERS)}"
    fields |= some(draw, id=(UUID, pydantic.Field(default_factory=uuid4)), kind=(Literal[name], name))
    config = some(draw, strict=True, frozen=True, extra=draw(st.sampled_from(["allow", "forbid"])))
    if config.get("extra") == "allow":
        optional["more"] = AWKWARD[4].values if awkward else TEXT
    namespace = {"model_config": config, **some(draw, size=pydantic.computed_field(property(len_of_fields)))}
    cls = pydantic.create_model(name, __base__=type("Base", (pydantic.BaseModel,), namespace), **fields)
    kind = instances(draw, cls, parts, required, optional, awkward)
    wrapper = draw(st.sampled_from([None, None, "root", "union"] if awkward or "kind" in fields else [None, "root"]))
    if wrapper == "root":
        root = pydantic.RootModel[list[cls]]
        return kind._replace(annotation=root, values=st.lists(kind.values, max_size=2).map(root))
    if wrapper == "union":
        other = pydantic.create_model("Other", kind=(Literal["other"], "other"))
        union = pydantic.RootModel[other | cls]
        return kind._replace(annotation=union, values=(kind.values | st.builds(other)).map(union))
    return kind


def len_of_fields(self) -> int:
    return len(type(self).model_fields)


def dataclass(draw, parts, awkward, decorate=dataclasses.dataclass):
    namespace, required, optional = {"__annotations__": {}}, {}, {}
    for number, part in enumerate(parts):
        name, options = f"field_{number}", some(draw, compare=False, repr=False)
        if draw(st.booleans()):
            options["default_factory"] = always(draw(part.values))
        namespace["__annotations__"][name], namespace[name] = part.annotation, dataclasses.field(**options)
        (optional if "default_factory" in options else required)[name] = part.values
    if draw(st.booleans()):
        made = uuid4 if awkward and draw(st.booleans()) else lambda: UUID(int=7)
        namespace["__annotations__"]["made"], namespace["made"] = UUID, dataclasses.field(init=False)
        namespace["__post_init__"] = lambda self: object.__setattr__(self, "made", made())
    cls = decorate(type(f"Data{next(NUMBERS)}", (), namespace), kw_only=True, **some(draw, frozen=True, slots=True))
    return instances(draw, cls, parts, required, optional, awkward)


def pydantic_dataclass(draw, parts, awkward):
    return dataclass(draw, parts, awkward, pydantic.dataclasses.dataclass)


def struct(draw, parts, awkward):
    options = some(draw, rename="camel", omit_defaults=True, array_like=True, tag=True, forbid_unknown_fields=True)
    fields, required, optional = [], {}, {}
    for number, part in enumerate(parts):
        name, field = f"field_{number}", (part.annotation,)
        how = draw(st.sampled_from(["required", "default", "unset"]))
        if how == "default":
            field += (msgspec.field(default_factory=always(draw(part.values))),)
        elif how == "unset" and (awkward or "array_like" not in options):
            field = (part.annotation | msgspec.UnsetType, msgspec.UNSET)
        fields.append((name, *field))
        (optional if field[1:] else required)[name] = part.values
    fields.sort(key=len)
    return instances(
        draw, msgspec.defstruct(f"Struct{next(NUMBERS)}", fields, **options), parts, required, optional, awkward
    )


def picture(value):
    """All that a task could tell about a value, but for the name of a time zone."""
    if isinstance(value, pydantic.BaseModel):
        return type(value), picture(dict(value)), sorted(value.model_fields_set)
    if isinstance(value, msgspec.Struct):
        return type(value), picture(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return type(value), [picture(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return {repr(key): picture(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [picture(item) for item in value]
    if isinstance(value, datetime):
        return datetime, value.isoformat(), value.tzinfo is None and value.fold
    return type(value), value if isinstance(value, frozenset | pydantic.SecretStr) else repr(value)


def check_round_trip(kind, value):
    def work(value: kind.annotation): ...

    payload = Arguments("work", work, kind.has_secret).encode({"value": value}, 1 << 20)
    assert payload == msgspec.json.encode(msgspec.json.decode(payload))
    try:
        arrived = Arguments("work", work, kind.has_secret).decode(payload)["value"]
    except InvalidArguments as error:
        raise AssertionError("It was enqueued, but cannot run.") from error
    assert picture(arrived) == picture(value)


@settings(max_examples=300)
@given(kinds(awkward=False), st.data())
def test_ordinary_values_arrive_equal(kind, data):
    check_round_trip(kind, data.draw(kind.values))


@settings(max_examples=300)
@given(kinds(awkward=True), st.data())
def test_any_value_arrives_equal_or_is_refused(kind, data):
    with suppress(InvalidArguments):
        check_round_trip(kind, data.draw(kind.values))
