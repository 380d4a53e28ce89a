"""The settings of afterwork.toml and their twins in code, checked and merged."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from afterwork.config.policy import ArchivalConfig, ArchivalPolicy, Policies
from afterwork.model.durations import parse_age, parse_rate, parse_seconds
from afterwork.model.errors import ConfigError, InvalidInput, unknown_name
from afterwork.model.job import LOCAL
from afterwork.model.text import as_word, check_choice, check_int, check_name, check_queue
from afterwork.model.values import DEFAULT_MAX_SIZE

LARGEST_PAYLOAD_SIZE = 16 << 20
MAX_QUEUE_CONCURRENCY = 1_000_000

_ROUTE_KEYS = ("target", "move_after", "on_unreachable")
_URL_KEYS = ("url", "url_env")

Table = dict[str, Any]


@dataclass(frozen=True)
class TierSettings:
    name: str
    url: str | ConfigError = field(repr=False)  # an unset url_env matters only to those who use the tier
    target: str | None
    move_after: timedelta | None  # counted from archived_at; None means never
    on_unreachable: str


@dataclass(frozen=True)
class Settings:
    app: str | None
    max_payload_size: int
    default_policy: ArchivalPolicy
    queue_policies: dict[str, ArchivalPolicy]
    archival: ArchivalConfig
    check_interval: float | None
    log_retention: timedelta | None
    tiers: dict[str, TierSettings]  # the queue's own database is the tier "local"
    queue_limits: dict[str, Table]
    keys: str = field(repr=False)

    @property
    def url(self) -> str:
        return str(self.tiers[LOCAL].url)

    def policies(self) -> Policies:
        return Policies(self.default_policy, self.queue_policies)


def parse_settings(layers: Iterable[Mapping[str, Any]], environ: Mapping[str, str]) -> Settings:
    """Later layers override earlier ones, key by key."""
    merged: Table = {}
    for layer in layers:
        merged = _merge(merged, _normalise(layer))
    archive = merged["archive"]
    with _section("archive"):
        default_policy = ArchivalPolicy(**_only(archive, ArchivalPolicy.KEYS))
        archival = ArchivalConfig(**_only(archive, ArchivalConfig.KEYS))
        interval = archive.get("check_interval", "1h")
        never = parse_age(interval, "check_interval") is None
        check_interval = None if never else parse_seconds(interval, "check_interval")
        log_retention = parse_age(archive.get("log_retention", "30d"), "log_retention")
    with _section(""):
        max_size = merged.get("max_payload_size", DEFAULT_MAX_SIZE)
        max_size = check_int(max_size, "max_payload_size", 2, LARGEST_PAYLOAD_SIZE)
        app = check_name(merged["app"], "app") if "app" in merged else None
    if not merged["database"]:
        raise ConfigError(
            "No database is set; give a URL (-u, or App(url)), set AFTERWORK_DATABASE_URL, "
            "or write [database] url in afterwork.toml."
        )
    if isinstance(url := _url(merged["database"], "database", environ), ConfigError):
        raise url
    tiers = {LOCAL: _tier(LOCAL, "archive", url, archive, archive)}
    for name, table in merged["tiers"].items():
        if name == LOCAL:
            raise ConfigError(f"The tier name {LOCAL!r} stands for the queue's own database; choose another.")
        tiers[name] = _tier(name, f"tiers.{name}", _url(table, f"tiers.{name}", environ), table, archive)
    _check_routes(tiers)
    encryption = merged["encryption"]
    return Settings(
        app=app,
        max_payload_size=max_size,
        default_policy=default_policy,
        queue_policies={name: _queue_policy(name, table) for name, table in archive["queues"].items()},
        archival=archival,
        check_interval=check_interval,
        log_retention=log_retention,
        tiers=tiers,
        queue_limits={name: _queue_limits(name, table) for name, table in merged["queues"].items()},
        keys=str(encryption.get("keys") or environ.get(str(encryption.get("keys_env", "AFTERWORK_KEYS")), "")),
    )


def _normalise(layer: Mapping[str, Any]) -> Table:
    sections = ("database", "archive", "tiers", "queues", "encryption")
    top = _table(layer, "", ("app", "max_payload_size", *sections))
    own_keys = ("check_interval", "log_retention", "queues", *_ROUTE_KEYS)
    archive = _table(top.get("archive", {}), "archive", (*ArchivalPolicy.KEYS, *ArchivalConfig.KEYS, *own_keys))
    archive["queues"] = _named(archive.get("queues", {}), "archive.queues", ArchivalPolicy.KEYS)
    return top | {
        "database": _table(top.get("database", {}), "database", _URL_KEYS),
        "archive": archive,
        "tiers": _named(top.get("tiers", {}), "tiers", (*_URL_KEYS, *_ROUTE_KEYS)),
        "queues": _named(top.get("queues", {}), "queues", ("concurrency", "rate")),
        "encryption": _table(top.get("encryption", {}), "encryption", ("keys", "keys_env")),
    }


def _table(value: object, section: str, keys: Iterable[str]) -> Table:
    with _section(section):
        if not isinstance(value, Mapping):
            raise InvalidInput("This must be a table of keys, not a single value.")
        table: Table = {}
        for written, item in value.items():
            key = as_word(written)
            if key not in keys:
                raise InvalidInput(unknown_name("key", written, keys))
            if key in table:
                raise InvalidInput(f"The key {key!r} is given twice.")
            table[key] = item
        if all(key in table for key in _URL_KEYS):
            raise InvalidInput("Give url or url_env, not both.")
        return table


def _named(value: object, section: str, keys: Iterable[str]) -> Table:
    if not isinstance(value, Mapping):
        raise ConfigError(f"[{section}] must hold named tables, such as [{section}.name].")
    return {name: _table(table, f"{section}.{name}", keys) for name, table in value.items()}


def _merge(base: Table, over: Table) -> Table:
    if any(isinstance(over.get(key), str) for key in _URL_KEYS):
        base = {key: value for key, value in base.items() if key not in _URL_KEYS}
    return base | {
        key: _merge(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }


def _only(table: Table, keys: Iterable[str]) -> Table:
    return {key: table[key] for key in keys if key in table}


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


def _tier(name: str, section: str, url: str | ConfigError, table: Table, archive: Table) -> TierSettings:
    with _section(section):
        target = check_name(table["target"], "target") if table.get("target") is not None else None
        if target is None and "move_after" in table:
            raise InvalidInput("move_after needs a target to move to.")
        choice = table.get("on_unreachable", archive.get("on_unreachable", "keep"))
        return TierSettings(
            check_name(name, "A tier name", 50),
            url,
            target,
            parse_age(table.get("move_after", "0s"), "move_after"),
            check_choice(choice, "on_unreachable", ("keep", "delete")),
        )


def _check_routes(tiers: dict[str, TierSettings]) -> None:
    for start in tiers:
        path = [start]
        while target := tiers[path[-1]].target:
            if target not in tiers:
                raise ConfigError(unknown_name("target tier", target, tiers.keys() - {LOCAL}))
            if target in path or target == LOCAL:
                raise ConfigError(f"The tiers make a cycle: {' -> '.join([*path, target])}.")
            path.append(target)


def _queue_policy(name: str, table: Table) -> ArchivalPolicy:
    with _section(f"archive.queues.{name}"):
        check_name(name, "A queue name")
        return ArchivalPolicy(**table)


def _queue_limits(name: str, table: Table) -> Table:
    with _section(f"queues.{name}"):
        check_queue(name)
        if table.get("concurrency") is not None:
            check_int(table["concurrency"], "concurrency", 1, MAX_QUEUE_CONCURRENCY)
        if table.get("rate") is not None:
            parse_rate(table["rate"])
        return table
