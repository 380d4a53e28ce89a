"""A few lines of text that pin a ledger's last entry. The manifest of an export is one, with the file's hash."""

import hashlib
import os
import re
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
_HASH = re.compile("[0-9a-f]{64}|none")
_SIGNATURE_LENGTH = 86


class Checkpoint(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`str()` of it is the text to keep."""

    database: str
    at: str
    jobs: int  # in the archive; in a manifest, in the file
    # Only in a manifest:
    archived: int | None = None  # how many of the file's jobs were archived, and so are covered by the ledger
    filter: str | None = None
    by: str | None = None
    file: str | None = None
    sha256: str | None = None
    public_key: str | None = None
    # Last but for the signature, so that a text which was cut short cannot pass for an unsigned one.
    entry: int
    hash: str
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


class _Reply(Struct, forbid_unknown_fields=True):
    """A checkpoint as the HTTP API sends it."""

    checkpoint: str


def public_keys(given: PublicKeys) -> list[PublicKey]:
    """A text may have several. An empty one is refused, since its file may have been lost."""
    texts = [given] if isinstance(given, str) else given or ()
    return [PublicKey(key) for text in texts for key in text.lstrip("\ufeff").split() or [text]]


def parse_checkpoint(text: str, name: str = "That") -> Checkpoint:
    """Mail and editors may have changed its line ends and indentation."""
    text = text.lstrip("\ufeff").strip().encode(errors="replace").decode()
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=Checkpoint)  # as --format json prints it
    with suppress(msgspec.DecodeError):
        text = msgspec.json.decode(text, type=_Reply).checkpoint
    title, *lines = [line.strip(" \t") for line in re.split("[\r\n]", text)]
    if re.fullmatch(rf"{_TITLE} \d+", title) and title != f"{_TITLE} {_FORMAT}":
        raise UnsupportedFormat(f"{name} is a checkpoint of a newer release; upgrade Afterwork.")
    pairs = [line.partition(": ")[::2] for line in lines if line]
    if title == f"{_TITLE} {_FORMAT}" and len(dict(pairs)) == len(pairs):
        with suppress(msgspec.ValidationError):
            found = msgspec.convert(dict(pairs), Checkpoint, strict=False)
            if _HASH.fullmatch(found.hash) and len(found.signature or "") == _SIGNATURE_LENGTH * bool(found.public_key):
                return found
    raise InvalidInput(f"{name} is not a whole checkpoint or manifest; it was cut short or changed, or is neither.")


def read_checkpoint(source: Checkpoint | FilePath) -> Checkpoint:
    """From a checkpoint, its text, or the path of a file that has it."""
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str) and ("\n" in source or source.startswith((f"{_TITLE} ", '{"'))):
        return parse_checkpoint(source)
    try:
        with open(source, "rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise InvalidInput(f"Cannot read {source}: {error.strerror or error}.") from None
    # PowerShell's ">" writes UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    return parse_checkpoint(data.decode(encoding, "replace"), str(source))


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
