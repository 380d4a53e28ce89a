"""Ed25519 signatures, for the ledger's entries, checkpoints and the manifests of exports."""

import base64
import os
import re
from functools import lru_cache
from typing import Literal

from afterwork.model.errors import ConfigError, InvalidInput, needs_extra

# Signed along with the text, so that a signature for one kind cannot stand for another.
Purpose = Literal["entry", "checkpoint"]

# As the signing key, it says that a ledger which was signed is to go on unsigned.
NO_KEY = "none"

_PRIVATE, _PUBLIC = "aw-private:", "aw-public:"


def new_signing_key() -> str:
    return _PRIVATE + _text(os.urandom(32))


class Signer:
    def __init__(self, private_key: str) -> None:
        if not (secret := _key_bytes(_PRIVATE, private_key)):
            raise ConfigError(f"A signing key begins with {_PRIVATE!r}; `afterwork keys new --signing` makes one.")
        with needs_extra("encryption", "Signing"):
            from cryptography.hazmat.primitives.asymmetric import ed25519
        self._key = ed25519.Ed25519PrivateKey.from_private_bytes(secret)
        self.public_key = _PUBLIC + _text(self._key.public_key().public_bytes_raw())

    def sign(self, purpose: Purpose, text: bytes) -> str:
        return _text(self._key.sign(_message(purpose, text)))


@lru_cache(8)
def signer_for(key: str) -> Signer | None:
    return None if key in ("", NO_KEY) else Signer(key)


class PublicKey:
    def __init__(self, public_key: str) -> None:
        if not (raw := _key_bytes(_PUBLIC, public_key)):
            raise InvalidInput(f"A public key is {_PUBLIC!r} and 43 more characters, as `keys new --signing` shows it.")
        with needs_extra("encryption", "Checking a signature"):
            from cryptography.hazmat.primitives.asymmetric import ed25519
        self._key = ed25519.Ed25519PublicKey.from_public_bytes(raw)

    def signed(self, purpose: Purpose, text: bytes, signature: str | None) -> bool:
        from cryptography.exceptions import InvalidSignature

        try:
            self._key.verify(base64.urlsafe_b64decode(f"{signature or ''}=="), _message(purpose, text))
        except (InvalidSignature, ValueError):
            return False
        return True


def _message(purpose: Purpose, text: bytes) -> bytes:
    return b"afterwork %b\n%b" % (purpose.encode(), text)


def _text(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _key_bytes(prefix: str, key: str) -> bytes | None:
    match = re.fullmatch(prefix + r"([A-Za-z0-9_-]{43})", key.strip())
    return base64.urlsafe_b64decode(match[1] + "=") if match else None
