"""A few lines of text that pin a ledger's last entry. The manifest of an export is one, with the file's hash."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from afterwork.model.errors import InvalidInput, UnsupportedFormat, VerificationFailed
from afterwork.model.signing import PublicKey, Signer

FilePath = str | os.PathLike[str]
PublicKeys = str | Iterable[str] | None

MANIFEST_ENDING = ".manifest"

_TITLE, _FORMAT = "afterwork checkpoint", "1"
_MAX_BYTES = 1 << 20


class Checkpoint(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`str()` of it is the text to keep."""

    database: str
    at: str
    entry: int
    hash: str
    jobs: int  # in the archive; in a manifest, in the file
    # Only in a manifest:
    archived: int | None = None  # how many of the file's jobs were archived, and so are covered by the ledger
    filter: str | None = None
    by: str | None = None
    file: str | None = None
    sha256: str | None = None
    public_key: str | None = None
    signature: str | None = None

    def __str__(self) -> str:
        lines = [f"{name}: {value}\n" for name, value in asdict(self).items() if value is not None]
        return "".join([f"{_TITLE} {_FORMAT}\n", *lines])

    def signed_by(self, signer: Signer | None) -> "Checkpoint":
        if signer is None:
            return self
        named = replace(self, public_key=signer.public_key)
        return replace(named, signature=signer.sign("checkpoint", str(named).encode()))

    def require_signed(self, keys: Sequence[PublicKey]) -> None:
        text = str(replace(self, signature=None)).encode()
        if not any(key.signed("checkpoint", text, self.signature) for key in keys):
            how = "was changed, or is signed with another key" if self.signature else "is not signed"
            raise VerificationFailed(f"The {'manifest' if self.sha256 else 'checkpoint'} {how}.")

    def keys(self, given: Sequence[PublicKey]) -> Sequence[PublicKey]:
        """The keys to trust: the given ones, or else its own."""
        return given or public_keys(self.public_key)


def public_keys(given: PublicKeys) -> list[PublicKey]:
    return [PublicKey(key) for key in ([given] if isinstance(given, str) else given or ())]


def parse_checkpoint(text: str, name: str = "That") -> Checkpoint:
    """Mail and editors may have changed its line ends and indentation."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(text.lstrip("\ufeff"), type=Checkpoint)  # as --format json prints it
    title, *lines = [line.strip(" \t\r") for line in text.lstrip("\ufeff").strip().split("\n")]
    if title.startswith(f"{_TITLE} ") and title != f"{_TITLE} {_FORMAT}":
        raise UnsupportedFormat(f"{name} is a checkpoint of a newer release; upgrade Afterwork.")
    pairs = [line.partition(": ")[::2] for line in lines if line]
    try:
        if title != f"{_TITLE} {_FORMAT}" or len(dict(pairs)) != len(pairs):
            raise msgspec.ValidationError
        return msgspec.convert(dict(pairs), Checkpoint, strict=False)
    except msgspec.ValidationError:
        raise InvalidInput(f"{name} is not a whole checkpoint, as `afterwork archive checkpoint` prints it.") from None


def read_checkpoint(source: Checkpoint | FilePath) -> Checkpoint:
    """From a checkpoint, its text, or the path of a file that has it."""
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str) and "\n" in source:
        return parse_checkpoint(source)
    try:
        with open(source, "rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise InvalidInput(f"Cannot read {source}: {error.strerror or error}.") from None
    # PowerShell's ">" writes UTF-16.
    return parse_checkpoint(data.decode("utf-16" if data[:2] == b"\xff\xfe" else "utf-8", "replace"), str(source))


def manifest_path(path: FilePath) -> Path:
    return Path(f"{os.fspath(path)}{MANIFEST_ENDING}")


def sha256_of(path: FilePath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_export(path: FilePath, *, manifest: FilePath | None = None, public_key: PublicKeys = None) -> Checkpoint:
    """Returns an export's manifest, or raises `VerificationFailed`. It needs no database."""
    found = read_checkpoint(manifest or manifest_path(path))
    if found.sha256 is None:
        raise InvalidInput("That is a checkpoint, not the manifest of an export.")
    if keys := found.keys(public_keys(public_key)):
        found.require_signed(keys)
    try:
        if sha256_of(path) != found.sha256:
            raise VerificationFailed(f"{os.fspath(path)} is not the file that its manifest describes.")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror or error}.") from None
    return found
