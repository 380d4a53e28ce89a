"""A folder or a bucket, as a place for whole files."""

import os
import secrets
import shutil
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow import fs

from afterwork.model.errors import ConfigError, unknown_name

_S3_OPTIONS = {
    "endpoint": "endpoint_override",
    "endpoint_override": "endpoint_override",
    "region": "region",
    "scheme": "scheme",
}


class Folder:
    def __init__(self, root: str, filesystem: Any = None) -> None:
        self.root = root.rstrip("/")
        self.filesystem = filesystem or fs.LocalFileSystem()
        self.label = self.root

    def open(self, name: str) -> Any:
        return self.filesystem.open_input_file(f"{self.root}/{name}")

    def folders(self) -> list[str]:
        """At the top, where a killed writer or a file manager may also have left a file."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return [entry.base_name for entry in entries if entry.type == fs.FileType.Directory]

    def names(self, folder: str) -> list[str]:
        selector = fs.FileSelector(f"{self.root}/{folder}".rstrip("/"), allow_not_found=True, recursive=True)
        return [entry.path[len(self.root) + 1 :] for entry in self.filesystem.get_file_info(selector)]

    def explain(self, failure: str) -> str:
        return " ".join(failure.split()).rstrip(".")

    def publish(self, name: str, content: IO[bytes]) -> None:
        """The file appears whole or not at all, and survives a power cut."""
        path = Path(self.root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with _unfinished(path).open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        _unfinished(path).rename(path)
        for folder in path.parents[: name.count("/") + 1]:
            _sync_folder(folder)

    def publish_again(self, name: str, content: IO[bytes]) -> None:
        """For a file that other processes may be writing too."""
        path = Path(self.root, name)
        own = path.with_name(f".{secrets.token_hex(8)}")
        self.publish(str(own.relative_to(self.root)), content)
        own.replace(path)

    def delete(self, name: str) -> None:
        path = Path(self.root, name)
        _unfinished(path).unlink(missing_ok=True)
        if path.exists():
            path.unlink(missing_ok=True)
            _sync_folder(path.parent)


class Bucket(Folder):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in url.partition("?")[0] or not parts.netloc:
            raise ConfigError("An S3 URL looks like s3://bucket/prefix; its keys go in the AWS_... variables.")
        options = {"region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")}
        for key, value in parse_qsl(parts.query):
            if key not in _S3_OPTIONS:
                raise ConfigError(unknown_name("S3 option", key, _S3_OPTIONS))
            options[_S3_OPTIONS[key]] = value
        retries = fs.AwsStandardS3RetryStrategy(max_attempts=3)
        filesystem = fs.S3FileSystem(**options, connect_timeout=10, request_timeout=60, retry_strategy=retries)
        super().__init__(parts.netloc + unquote(parts.path), filesystem)
        self.label = f"s3://{self.root}"

    def explain(self, failure: str) -> str:
        # Without s3:ListBucket, S3 says "denied" of an object that is just not there.
        needs = "; a tier needs s3:ListBucket on its bucket, and s3:GetObject, s3:PutObject and s3:DeleteObject"
        return super().explain(failure) + (needs if "ACCESS_DENIED" in failure else "")

    def publish(self, name: str, content: IO[bytes]) -> None:
        with self.filesystem.open_output_stream(f"{self.root}/{name}", compression=None) as upload:
            shutil.copyfileobj(content, upload, 8 << 20)

    def publish_again(self, name: str, content: IO[bytes]) -> None:
        self.publish(name, content)

    def delete(self, name: str) -> None:
        try:
            self.filesystem.delete_file(f"{self.root}/{name}")
        except FileNotFoundError:
            return


def place_for(url: str) -> Folder:
    parts = urlsplit(url)
    if parts.scheme == "s3":
        return Bucket(url)
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/") or parts.query or parts.fragment:
        raise ConfigError("A folder's URL needs three slashes and a full path, as in file:///var/archive/jobs.")
    return Folder(unquote(parts.path))


def _unfinished(path: Path) -> Path:
    # Query engines skip names that start with a dot, and so does *.parquet.
    return path.with_name(f".{path.name}.tmp")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
