"""Checks and merges the settings of afterwork.toml, the environment and code."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.config.sections import SECTIONS, Encryption, General, Location, Passes, QueueLimits, Route
from afterwork.config.sources import SourceKeys, SourceSettings
from afterwork.model.errors import ConfigError, InvalidInput, unknown_name
from afterwork.model.job import LOCAL
from afterwork.model.keys import Keys, keys_of
from afterwork.model.text import as_word, check_literal, check_name, check_queue

Table = dict[str, Any]
_K = TypeVar("_K", bound=Keys)


@dataclass(frozen=True)
class TierSettings:
    name: str
    url: str | ConfigError = field(repr=False)  # an unset url_env matters only to those who use the tier
    route: Route


@dataclass(frozen=True)
class Settings:
    max_payload_size: int
    default_policy: ArchivalPolicy
    queue_policies: dict[str, ArchivalPolicy]
    archival: ArchivalConfig
    passes: Passes
    tiers: dict[str, TierSettings]  # the queue's own database is the tier "local"
    queue_limits: dict[str, QueueLimits]
    sources: dict[str, SourceSettings]
    keys: str = field(repr=False)
    signing_key: str = field(repr=False)

    @property
    def url(self) -> str:
        return str(self.tiers[LOCAL].url)


def parse_settings(layers: Iterable[Mapping[str, Any]], environ: Mapping[str, str]) -> Settings:
    """Later layers override earlier ones, key by key."""
    merged: Table = {}
    for layer in layers:
        merged = _merge(merged, _normalise(layer, "", ""))
    archive, encryption = merged["archive"], Encryption(**merged["encryption"])
    if not merged["database"]:
        raise ConfigError(
            "No database is set; give a URL (-u, or App(url)), set AFTERWORK_DATABASE_URL, "
            "or write [database] url in afterwork.toml."
        )
    if isinstance(url := _url(merged["database"], "database", environ), ConfigError):
        raise url
    tiers = {LOCAL: _tier(LOCAL, "archive", url, archive)}
    for name, table in merged["tiers"].items():
        if name == LOCAL:
            raise ConfigError(f"The tier name {LOCAL!r} stands for the queue's own database; choose another.")
        inherited = {"on_unreachable": tiers[LOCAL].route.on_unreachable}
        tiers[name] = _tier(name, f"tiers.{name}", _url(table, f"tiers.{name}", environ), inherited | table)
    _check_routes(tiers)
    with _section("queues"):
        limits = {check_queue(name): table for name, table in merged["queues"].items()}
    return Settings(
        max_payload_size=_read(General, "", merged).max_payload_size,
        default_policy=_read(ArchivalPolicy, "archive", archive),
        queue_policies={q: _read(ArchivalPolicy, f"archive.queues.{q}", t) for q, t in archive["queues"].items()},
        archival=_read(ArchivalConfig, "archive", archive),
        passes=_read(Passes, "archive", archive),
        tiers=tiers,
        queue_limits={name: _read(QueueLimits, f"queues.{name}", table) for name, table in limits.items()},
        sources={name: _source(name, table, environ) for name, table in merged["sources"].items()},
        keys=str(encryption.keys or environ.get(str(encryption.keys_env), "")),
        signing_key=str(encryption.signing_key or environ.get(str(encryption.signing_key_env), "")).strip(),
    )


def keys_in(section: str) -> dict[str, str | None]:
    """A section's own keys, and its subsections with their full names."""
    inner = {name.removesuffix(".*").rpartition("."): name for name in SECTIONS if name}
    own = dict.fromkeys(key for kind in SECTIONS[section] for key in keys_of(kind))
    return own | {key: name for (parent, _, key), name in inner.items() if parent == section}


def _normalise(value: object, section: str, shown: str) -> Table:
    keys, table = keys_in(section), {}
    with _section(shown):
        if not isinstance(value, Mapping):
            raise InvalidInput("This must be a table of keys, not a single value.")
        for written, item in value.items():
            if (key := as_word(written)) not in keys:
                raise InvalidInput(unknown_name("key", written, keys))
            if key in table:
                raise InvalidInput(f"The key {key!r} is given twice.")
            table[key] = item
        if table.keys() >= keys_of(Location).keys():
            raise InvalidInput("Give url or url_env, not both.")
    return table | {key: _subsection(table.get(key, {}), inner) for key, inner in keys.items() if inner}


def _subsection(value: object, section: str) -> Table:
    if (parent := section.removesuffix(".*")) == section:
        return _normalise(value, section, section)
    with _section(parent):
        if not isinstance(value, Mapping):
            raise InvalidInput(f"This must hold named tables, such as [{parent}.name].")
        names = [check_literal(check_name(name, "A name")) for name in value]
    return {name: _normalise(value[name], section, f"{parent}.{name}") for name in names}


def _read(kind: type[_K], section: str, table: Table) -> _K:
    with _section(section):
        return kind.among(table)


def _merge(base: Table, over: Table) -> Table:
    if any(isinstance(over.get(key), str) for key in keys_of(Location)):
        base = {key: value for key, value in base.items() if key not in keys_of(Location)}
    return base | {
        key: _merge(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }


@contextmanager
def _section(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise ConfigError(f"[{name}] {error}" if name else str(error)) from None


def _url(table: Table, section: str, environ: Mapping[str, str]) -> str | ConfigError:
    url = environ.get(str(table["url_env"])) if "url_env" in table else table.get("url")
    if isinstance(url, str) and url.strip():
        return url.strip()
    if "url_env" not in table:
        raise ConfigError(f"[{section}] needs a url, as text such as 'sqlite:///jobs.db', or a url_env.")
    if "://" in str(table["url_env"]):
        raise ConfigError(f"[{section}] url_env must name an environment variable; a URL goes in url.")
    return ConfigError(f"[{section}] The environment variable {table['url_env']!r} is not set.")


def _tier(name: str, section: str, url: str | ConfigError, table: Table) -> TierSettings:
    with _section(section):
        route = Route.among(table)
        if route.target is None and "move_after" in table:
            raise InvalidInput("move_after needs a target to move to.")
        return TierSettings(check_name(name, "A tier name", 50), url, route)


def _source(name: str, table: Table, environ: Mapping[str, str]) -> SourceSettings:
    url = _url(table, f"sources.{name}", environ)
    with _section(f"sources.{name}"):
        return SourceSettings(name, url, SourceKeys.among(table))


def _check_routes(tiers: dict[str, TierSettings]) -> None:
    for start in tiers:
        path = [start]
        while target := tiers[path[-1]].route.target:
            if target not in tiers:
                raise ConfigError(unknown_name("target tier", target, tiers.keys() - {LOCAL}))
            if target in path or target == LOCAL:
                raise ConfigError(f"The tiers make a cycle: {' -> '.join([*path, target])}.")
            path.append(target)
