"""The keys of afterwork.toml, section by section. Those of the archive's policy are in `policy`."""

from datetime import timedelta
from typing import Annotated

from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.config.sources import SourceKeys
from afterwork.model.durations import parse_age, parse_limit, parse_rate
from afterwork.model.keys import Key, Keys, as_given, optional
from afterwork.model.text import between, check_name, one_of
from afterwork.model.values import DEFAULT_MAX_SIZE


class General(Keys):
    app: Annotated[str | None, Key(check_name)]
    max_payload_size: Annotated[int, Key(between(2, 16 << 20), default=DEFAULT_MAX_SIZE)]


class Location(Keys):
    url: Annotated[object, Key(as_given)]
    url_env: Annotated[object, Key(as_given)]


class Route(Keys):
    target: Annotated[str | None, Key(optional(check_name))]
    move_after: Annotated[timedelta | None, Key(parse_age, default="0s")]  # from archived_at; None means never
    on_unreachable: Annotated[str, Key(one_of("keep", "delete"), default="keep")]


class Passes(Keys):
    check_interval: Annotated[float | None, Key(parse_limit, default="1h")]
    log_retention: Annotated[timedelta | None, Key(parse_age, default="30d")]


class QueueLimits(Keys):
    concurrency: Annotated[int | None, Key(optional(between(1, 10**6)), "Jobs at once, over all workers.", takes=int)]
    rate: Annotated[
        str | None, Key(optional(lambda *rate: parse_rate(*rate).text), "Starts over all workers, such as 5/s.")
    ]


class Encryption(Keys):
    keys: Annotated[object, Key(as_given)]
    keys_env: Annotated[object, Key(as_given, default="AFTERWORK_KEYS")]
    signing_key: Annotated[object, Key(as_given)]
    signing_key_env: Annotated[object, Key(as_given, default="AFTERWORK_SIGNING_KEY")]


# A name that ends in ".*" stands for tables that the user names, such as [tiers.cold].
SECTIONS: dict[str, tuple[type[Keys], ...]] = {
    "": (General,),
    "database": (Location,),
    "archive": (ArchivalPolicy, ArchivalConfig, Passes, Route),
    "archive.queues.*": (ArchivalPolicy,),
    "tiers.*": (Location, Route),
    "sources.*": (Location, SourceKeys),
    "queues.*": (QueueLimits,),
    "encryption": (Encryption,),
}
