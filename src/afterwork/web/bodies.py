"""Request bodies and query strings, made from the declared keys. The core checks the values."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.config.sections import QueueLimits
from afterwork.model.filter import TIMES, Filter, parse_filter, parse_where
from afterwork.model.keys import Key, keys_of
from afterwork.queue.options import EnqueueOptions


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def as_keys(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


def _in_json(key: Key) -> Any:
    takes = {list[str]: str | list[str], dict: dict[str, Any]}.get(key.takes, key.takes)
    return takes | None, Field(None, description=key.help, min_length=1 if key.takes is dict else None)


def _in_query(key: Key) -> Any:
    return (list[str], Field([], description=key.help)) if key.takes in (list[str], dict) else _in_json(key)


def _model(kind: type, base: Any = Body, form: Any = _in_json) -> Any:
    declared = {name: form(key) for name, key in keys_of(kind).items() if key.takes}
    return create_model(kind.__name__, __base__=base, **declared)


class FilterBody(_model(Filter)):
    """A job matches when every given part does."""


class Policy(_model(ArchivalPolicy)):
    """Ages such as "7d"; null or "never" archives none. A key that is left out comes from the configuration."""


class Config(_model(ArchivalConfig)):
    """How segments are compressed and checked."""


class Limits(_model(QueueLimits)):
    """Both hold over all workers. One that is left out stays, and null lifts one. An empty body lifts both."""


class NewJob(_model(EnqueueOptions)):
    task: str
    payload: dict[str, Any] = Field(default={}, description="The arguments by name.")


class Export(Body):
    filter: FilterBody = FilterBody()
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"
    with_manifest: bool = Field(default=False, description="Send a zip of the file and its manifest.")
    plain_text: bool = Field(default=False, description="Decrypt encrypted jobs. It needs an admin.")


class FilterQuery(_model(Filter, BaseModel, _in_query)):
    def written(self) -> dict[str, Any]:
        """The parts that were given, as they go into a URL."""
        parts = {name: value for name, value in self if name in keys_of(Filter) and value not in (None, [])}
        return parts | ({} if self.archived is None else {"archived": "yes" if self.archived else "no"})

    def as_keys(self) -> dict[str, Any]:
        keys = self.written() | ({} if self.archived is None else {"archived": self.archived})
        return keys | ({"where": parse_where(self.where)} if self.where else {})

    def pinned(self) -> Any:
        """With its dates made absolute, so that a confirmation means what its preview meant."""
        read = parse_filter(**self.as_keys()).as_keys()
        return FilterBody(**self.as_keys() | {name: read[name].isoformat() for name in TIMES if name in read})
