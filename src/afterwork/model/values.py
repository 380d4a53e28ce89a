"""Encodes payloads and results as compact JSON in one spelling, refusing whatever JSON would lose."""

import math
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec

from afterwork.model import pydantic_values
from afterwork.model.contents import MAX_DEPTH, SCALARS, Contents, dotted
from afterwork.model.errors import InvalidArguments, InvalidInput, PayloadTooLarge
from afterwork.model.pydantic_values import Spelling

DEFAULT_MAX_SIZE = 1 << 20

_MASK = f'"{pydantic_values.MASK}"'.encode()

# What msgspec and pydantic raise for a value that they cannot write.
NOT_JSON = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


def _exact_number(text: str) -> float | Decimal:
    number = float(text)
    if math.isinf(number):
        raise ValueError("a number is too large to be read back")
    return number if Decimal(repr(number)) == Decimal(text) else Decimal(text)


_encode, _decode = msgspec.json.encode, msgspec.json.decode
_encode_exactly = msgspec.json.Encoder(decimal_format="number").encode
decode_exactly = msgspec.json.Decoder(float_hook=_exact_number).decode


def encode_value(value: object, what: str, max_size: int, encrypted: bool = False) -> bytes:
    try:
        data = _encode(value)
        # Plain JSON reads back equal, which is much quicker to see than to walk it.
        if len(data) <= max_size and (type(value) in SCALARS or (is_shallow(data) and _decode(data) == value)):
            return data
    except NOT_JSON:
        pass
    secrets: Iterable[Any] = ()
    try:
        contents = Contents(value)
        secrets = contents.secrets.values()
        check_secrets(contents, encrypted)
        data = write(value, contents, Spelling())
        # A computed field can make a secret that the model does not hold.
        if _MASK in data and (secrets or Contents([one.model_dump() for one in contents.models.values()]).secrets):
            raise ValueError("a secret would be stored as asterisks")
    except NOT_JSON as error:
        raise InvalidArguments(pydantic_values.masked(str(refusal(what, error)), secrets)) from None
    return check_size(data, what, max_size)


def write(value: object, contents: Contents, spelling: Spelling) -> bytes:
    data = _encode(value, enc_hook=partial(_to_plain, spelling, bool(contents.secrets)))
    for raw in contents.raws:  # one by one, since two halves could make a whole
        try:
            decode_exactly(raw)
        except (msgspec.DecodeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"a msgspec.Raw is not valid JSON ({error})") from None
    if contents.raws:
        data = _encode_exactly(decode_exactly(data))
    if (contents.raws or contents.models) and not is_shallow(data):
        Contents(_decode(data))
    return data


def is_shallow(data: bytes) -> bool:
    """Whether the bytes alone show that the nesting is within the limit."""
    return len(data) <= 2 * MAX_DEPTH or data.count(b"[") + data.count(b"{") <= MAX_DEPTH


def check_size(data: bytes, what: str, max_size: int) -> bytes:
    if len(data) > max_size:
        raise PayloadTooLarge(f"{what}: {len(data):,} bytes is over the limit of {max_size:,} (max_payload_size).")
    return data


def check_secrets(contents: Contents, encrypted: bool) -> None:
    if contents.secrets and not encrypted:
        place = dotted(next(iter(contents.secrets)))
        raise ValueError(f"{f'`{place}`' if place else 'it'} is a secret, which only a task with encrypt=True stores")


def refusal(what: str, error: Exception) -> InvalidInput:
    """An encoder's error as one sentence."""
    if isinstance(error, InvalidInput):
        return error
    if isinstance(error, RecursionError):
        return InvalidArguments(f"{what}: nested deeper than {MAX_DEPTH} levels.")
    if isinstance(error, UnicodeEncodeError):
        return InvalidArguments(f"{what}: text with a lone surrogate is not valid JSON.")
    return InvalidArguments(f"{what}: {error}.")


def parse_payload(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f'The payload must be a JSON object, such as \'{{"to": "ada"}}\': {error}.') from None


def _to_plain(spelling: Spelling, has_secrets: bool, value: Any) -> Any:
    if pydantic_values.is_secret(value):
        if not has_secrets:
            raise ValueError("a secret lies where it cannot be checked")
        return pydantic_values.reveal(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if pydantic_values.owns(type(value)):
        return pydantic_values.dump(pydantic_values.adapter_of(value.__class__), value, spelling, has_secrets)
    raise TypeError(f"{type(value).__name__} objects are not JSON")
