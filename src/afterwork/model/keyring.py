"""Encrypts a job's contents with AES-256-GCM, each value bound to the job's id and to its field."""

import base64
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from afterwork.model.errors import ConfigError, MissingKey, UnsupportedFormat, needs_extra
from afterwork.model.job import Archived, Job
from afterwork.model.record import NULL, AttemptRecord, Record, to_job

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_VERSION = "aw1"
_NONCE_SIZE = 12
_KEY = re.compile(r"([A-Za-z0-9_.-]{1,32}):([A-Za-z0-9+/_-]{43})=?")

_Convert = Callable[[bytes, str], bytes]


def new_key(key_id: str) -> str:
    entry = f"{key_id}:{base64.urlsafe_b64encode(os.urandom(32)).decode()}"
    Keyring(entry)
    return entry


class Keyring:
    """Keys written as `id:base64`, comma-separated. The first encrypts; all of them decrypt."""

    def __init__(self, entries: str = "") -> None:
        self._ciphers: dict[str, AESGCM] = {}
        for position, entry in enumerate(entries.replace(",", " ").split(), 1):
            match = _KEY.fullmatch(entry)
            if not match or match[1] in self._ciphers:
                raise ConfigError(
                    f"Encryption key {position} must be an id of its own, a colon and 32 bytes in base64; "
                    "`afterwork keys new` makes one."
                )
            with needs_extra("encryption", "Encryption"):
                from cryptography.hazmat.primitives.ciphers import aead
            self._ciphers[match[1]] = aead.AESGCM(base64.urlsafe_b64decode(match[2] + "="))

    @property
    def ids(self) -> list[str]:
        return list(self._ciphers)

    @property
    def current(self) -> str:
        if not self._ciphers:
            raise MissingKey("Encryption needs a key; set AFTERWORK_KEYS (`afterwork keys new` makes one).")
        return self.ids[0]

    def to_job(self, record: Record, archived: Archived | None = None) -> Job:
        """The job in the clear, or locked if its key is not here."""
        if record.key_id in self._ciphers:
            return to_job(self.decrypt(record), archived, encrypted=True)
        return to_job(record, archived)

    def opened(self, record: Record) -> Record:
        """The record in the clear, or as it is if its key is not here."""
        return self.decrypt(record) if record.key_id in self._ciphers else record

    def encrypt(self, record: Record) -> Record:
        key_id = self.current
        cipher = self._ciphers[key_id]

        def seal(plain: bytes, field: str) -> bytes:
            nonce = os.urandom(_NONCE_SIZE)
            sealed = nonce + cipher.encrypt(nonce, plain, f"{record.id}/{field}".encode())
            return f"{_VERSION}:".encode() + base64.b64encode(sealed)

        return _convert(record, key_id, seal, lambda value, field: b'"%s"' % seal(value, field))

    def decrypt(self, record: Record) -> Record:
        """The record in the clear. One that is not encrypted comes back as it is."""
        if record.key_id is None:
            return record
        cipher = self._ciphers.get(record.key_id)
        if cipher is None:
            raise MissingKey(f"Job {record.id} is encrypted with the key {record.key_id!r}, which is not set.")
        from cryptography.exceptions import InvalidTag

        def open_text(text: bytes, field: str) -> bytes:
            version, _, encoded = text.partition(b":")
            if version.decode() != _VERSION:
                raise UnsupportedFormat(f"Job {record.id} was encrypted by a newer release of Afterwork.")
            sealed = base64.b64decode(encoded)
            return cipher.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], f"{record.id}/{field}".encode())

        try:
            return _convert(
                record, None, open_text, lambda v, f: open_text(msgspec.json.decode(v, type=str).encode(), f)
            )
        except (InvalidTag, ValueError):
            raise MissingKey(
                f"Job {record.id} does not decrypt: the key {record.key_id!r} is wrong, or the data was changed."
            ) from None


def _convert(record: Record, key_id: str | None, text: _Convert, value: _Convert) -> Record:
    def optional(content: str | None, field: str) -> str | None:
        return None if content is None else text(content.encode(), field).decode()

    def attempt(old: AttemptRecord) -> AttemptRecord:
        if old.outcome == "lost":  # its fixed text is written by a rescuer that may have no key
            return old
        return replace(
            old,
            error=optional(old.error, f"{old.number}/error"),
            traceback=optional(old.traceback, f"{old.number}/traceback"),
            result=old.result and value(old.result.encode(), "result").decode(),
            logs=tuple(replace(x, message=optional(x.message, f"{old.number}/log")) for x in old.logs),
        )

    return replace(
        record,
        key_id=key_id,
        payload=Raw(value(bytes(record.payload), "payload")),
        result=NULL if record.result == NULL else Raw(value(bytes(record.result), "result")),
        attempts=tuple(map(attempt, record.attempts)),
    )
