"""Reads forms and query strings. Unlike the API, they send every field, so a blank one means "not given"."""

import re
from typing import Annotated, TypeVar, get_origin

from fastapi import Depends, Request
from pydantic import BaseModel
from starlette.datastructures import QueryParams

from afterwork.model.errors import InvalidInput, unknown_name

_Model = TypeVar("_Model", bound=BaseModel)

# What mail, chat and paging tools add to a link. Any other unknown name is refused, since it may be a misspelt filter.
_TRACKING = re.compile(r"(utm|mc|mkt|mtm|pk|ref)_\w+|_\w+|\w+clid|ref|referrer")


def filled(fields: QueryParams) -> QueryParams:
    return QueryParams([(name, text.strip()) for name, text in fields.multi_items() if text.strip() and name != "csrf"])


def read(model: type[_Model], fields: QueryParams, **more: object) -> _Model:
    values = dict(more)
    for name in fields.keys() - more.keys():
        if name not in model.model_fields:
            raise InvalidInput(unknown_name("field", name[:60], model.model_fields))
        several, given = get_origin(model.model_fields[name].annotation) is list, fields.getlist(name)
        if len(given) > 1 and not several:
            raise InvalidInput(f"{name} may be given only once.")
        values[name] = given if several else given[0]
    return model.model_validate(values, strict=False)


async def _form(request: Request) -> QueryParams:
    # A browser sends each line break as two characters.
    return filled(QueryParams((await request.body()).replace(b"%0D%0A", b"%0A")))


async def _query(request: Request) -> QueryParams:
    return filled(
        QueryParams([item for item in request.query_params.multi_items() if not _TRACKING.fullmatch(item[0])])
    )


Form = Annotated[QueryParams, Depends(_form)]
Asked = Annotated[QueryParams, Depends(_query)]
