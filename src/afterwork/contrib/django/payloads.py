"""Stores a Django call by argument name, so that filters and tag templates work, and gives it back as it was made."""

import inspect
import json
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

from afterwork.contrib.django.tasks_api import Task, normalize_json
from afterwork.queue.task import Task as CoreTask

# Lists the arguments that were given by position; a star marks the one that holds *args.
_POSITIONAL = "_positional"


def payload_signature(task: Task) -> inspect.Signature:
    """Without annotations, because Django hands a task plain JSON whatever they say."""
    own = list(inspect.signature(task.func).parameters.values())[1 if task.takes_context else 0 :]
    parameters = [one.replace(annotation=Parameter.empty) for one in own]
    parameters.append(Parameter(_POSITIONAL, Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters, key=lambda one: one.kind))


def to_payload(task: CoreTask[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    args, named = json.loads(json.dumps(normalize_json([args, kwargs])))
    payload = task.arguments.by_name(args, named)
    if args:
        parameters = inspect.signature(task.function).parameters
        payload[_POSITIONAL] = [
            f"*{name}" if parameters[name].kind is Parameter.VAR_POSITIONAL else name
            for name in payload
            if name not in named
        ]
    return payload


def to_payloads(task: CoreTask[..., Any], calls: Sequence[Any]) -> list[Any]:
    """What is no mapping is left for the enqueue to refuse."""
    return [to_payload(task, (), named) if isinstance(named, Mapping) else named for named in calls]


def from_payload(payload: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    kwargs = dict(payload)
    args: list[Any] = []
    for name in kwargs.pop(_POSITIONAL, None) or ():
        args += kwargs.pop(name[1:]) if name.startswith("*") else [kwargs.pop(name)]
    return args, kwargs
