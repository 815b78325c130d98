"""What envd says is the guest's word, so each reply is checked against the shape that it should have."""

from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from treesearch.errors import GuestDied

T = TypeVar("T")

_adapter = cache(TypeAdapter)


class Started(BaseModel):
    pid: int


class Output(BaseModel):
    chunks: list[tuple[str, bytes]]
    offset: int
    exit_code: int | None


def checked(shape: type[T], reply: Any) -> T:
    try:
        return _adapter(shape).validate_python(reply)  # type: ignore[no-any-return, arg-type]
    except ValidationError as error:
        raise malformed() from error


def malformed() -> GuestDied:
    return GuestDied("envd's reply is malformed")
