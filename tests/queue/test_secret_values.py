import traceback
from dataclasses import dataclass
from datetime import date
from enum import Enum
from pathlib import Path

import pydantic
import pytest
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from sqlalchemy import make_url

from afterwork import InvalidArguments, InvalidInput
from afterwork.model.keyring import new_key
from afterwork.model.values import encode_value
from afterwork.queue.arguments import Arguments
from support import count

CLEAR = "hunter2"
TOKEN = SecretStr(CLEAR)


class Birthday(Secret[date]):
    def _display(self):
        return "****-**-**"


class Login(BaseModel):
    user: str = "ada"
    password: SecretStr = pydantic.Field(alias="pass")
    more: dict[str, list[SecretBytes | None]] = {}
    pin: Secret[int] | None = None
    born: Birthday | None = None


class Revealing(BaseModel):
    password: SecretStr

    @pydantic.field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


class Masking(BaseModel):
    password: SecretStr

    @pydantic.field_serializer("password")
    def mask(self, password):
        return str(password)


class Quoting(BaseModel):
    password: SecretStr

    @pydantic.field_validator("password")
    def refuse(cls, password):
        raise ValueError(f"{password.get_secret_value()} is weak")


@dataclass
class Mailer:
    token: SecretStr


LOGIN = Login(**{"pass": CLEAR}, more={"k": [None, b"key"]}, pin=1234, born=date(1815, 12, 10))
HOLDERS = [
    (SecretStr, TOKEN),
    (SecretBytes, SecretBytes(CLEAR.encode())),
    (Secret[list[str]], Secret[list[str]]([CLEAR])),
    (Login, LOGIN),
    (list[Login | Mailer], [LOGIN, Mailer(TOKEN)]),
    (Revealing, Revealing(password=CLEAR)),
    (Mailer, Mailer(TOKEN)),
]


def echo_of(kind):
    def echo(value):
        return value

    echo.__annotations__["value"] = kind
    return echo


@pytest.fixture
def keyed_app(make_app, new_database):
    return make_app(new_database("sqlite"), keys=new_key("k"))


@pytest.mark.parametrize(("kind", "value"), HOLDERS)
def test_a_secret_is_stored_whole_by_an_encrypted_task(kind, value):
    arguments = Arguments("echo", echo_of(kind), encrypted=True)
    assert arguments.decode(arguments.encode({"value": value}, 1000)) == {"value": value}
    result = encode_value(value, "", 1000, encrypted=True)
    assert CLEAR.encode() in result
    assert b"*" not in result


@pytest.mark.parametrize(("kind", "value"), [*HOLDERS, (SecretStr, CLEAR), (Login, {"pass": CLEAR}), (str, TOKEN)])
def test_a_secret_is_refused_without_encryption(kind, value):
    with pytest.raises(InvalidArguments, match="encrypt=True") as caught:
        Arguments("echo", echo_of(kind)).encode({"value": value}, 1000)
    assert CLEAR not in str(caught.value)


def test_a_secret_result_completes_only_an_encrypted_job(keyed_app):
    sealed = keyed_app.task(name="sealed", encrypt=True)(echo_of(Mailer)).enqueue(Mailer(TOKEN))
    bare = keyed_app.task(name="bare")(lambda: LOGIN).enqueue()
    keyed_app.run_worker(drain=True)
    assert keyed_app.jobs.get(sealed.id).result == {"token": CLEAR}
    failed = keyed_app.jobs.get(bare.id)
    assert (failed.status, failed.result, "encrypt=True" in failed.error) == ("failed", None, True)
    database = Path(make_url(keyed_app.settings.url).database)
    stored = b"".join(file.read_bytes() for file in database.parent.glob(f"{database.name}*"))
    assert b"sealed" in stored
    assert CLEAR.encode() not in stored


def test_a_secret_that_the_model_keeps_to_itself_is_no_obstacle_to_a_result():
    class User(BaseModel):
        name: str
        password: SecretStr = pydantic.Field(exclude=True)

    assert encode_value(User(name="ada", password=CLEAR), "", 1000) == b'{"name":"ada"}'


class Deriving(BaseModel):
    @pydantic.computed_field
    def token(self) -> SecretStr:
        return TOKEN


@pytest.mark.parametrize(("result", "encrypted"), [(Masking(password=CLEAR), True), (Deriving(), False)])
def test_a_result_is_never_stored_as_asterisks(result, encrypted):
    with pytest.raises(InvalidArguments, match="asterisks"):
        encode_value(result, "", 1000, encrypted)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Masking, Masking(password=CLEAR)),
        (Quoting, {"password": CLEAR}),
        (Login, {"pass": CLEAR, "user": [CLEAR]}),
        (Login, {"password_": CLEAR}),
        (Enum("Colour", {"RED": "red"}), TOKEN),
        (SecretBytes, SecretBytes(b"\xff" + CLEAR.encode())),
        (str, TOKEN),
    ],
)
def test_no_refusal_quotes_a_secret(kind, value):
    with pytest.raises(InvalidArguments) as caught:
        Arguments("echo", echo_of(kind), encrypted=True).encode({"value": value}, 1000)
    assert CLEAR not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "template", ["{value}", "{value.password}", "{value.password._secret_value}", "{value.more[k]}"]
)
def test_a_secret_fills_no_tag_or_unique_key(keyed_app, template):
    for name, options in {"tag": {"tags": [template]}, "key": {"unique_key": template}}.items():
        with pytest.raises(InvalidInput, match="holds a secret"):
            keyed_app.task(name=name, encrypt=True, **options)(echo_of(Login)).enqueue(LOGIN)
    assert count(keyed_app, "jobs") == 0
    assert keyed_app.task(encrypt=True, tags=["{value.user}"])(echo_of(Login)).enqueue(LOGIN).tags == ["ada"]
