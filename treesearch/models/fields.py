"""The building blocks of requests and records, with their limits."""

from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, WrapValidator, model_validator
from pydantic_core import CoreSchema, to_json

from treesearch.models.sizes import unescaped_size

MAX_METADATA = 4 << 20
TOO_MUCH_METADATA = f"metadata is limited to {MAX_METADATA >> 20} MiB of JSON; keep bulky data in a file"
_MORE_THAN_ANY_HAS = 64
"""Fields of a model."""


def _fail_fast(schema: Any) -> None:
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class FailFast(BaseModel):
    """Its lists and dicts are validated only up to their first bad item, since each error takes over a kilobyte."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema


class Request(FailFast):
    """Something sent to the server. A misspelt field or a wrong type is refused, not guessed at."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _few_unknown_fields(cls, given: Any) -> Any:
        """Each would be an error of its own. Any that remains gets the request refused."""
        if isinstance(given, dict) and len(given) > _MORE_THAN_ANY_HAS:
            return dict(islice(given.items(), _MORE_THAN_ANY_HAS))
        return given


class Record(BaseModel):
    """Something the server tells. Unknown fields are ignored, so that an old client can use a new server."""


class EncodedJson(bytes):
    """An action's metadata in a large request, kept as compact JSON. Parsed, it would take up to 20 times the room."""


def _within_limit(given: Any, validate: Callable[[Any], Any]) -> Any:
    metadata = given if isinstance(given, EncodedJson) else validate(given)
    if unescaped_size(encoded(metadata)) > MAX_METADATA:
        raise ValueError(TOO_MUCH_METADATA)
    return metadata


def encoded(metadata: dict[str, Any] | EncodedJson) -> bytes:
    return metadata if isinstance(metadata, EncodedJson) else to_json(metadata)


Finite = Annotated[float, Field(allow_inf_nan=False)]
Score = Annotated[Finite, Field(ge=-1e100, le=1e100)]
"""Bounded, so that no sum of scores overflows."""
Count = Annotated[int, Field(ge=0, lt=2**63)]
Key = Annotated[str, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
RuntimeName = Literal["vm", "gvisor"]
Metadata = Annotated[dict[str, Any], WrapValidator(_within_limit)]
