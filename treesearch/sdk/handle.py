"""What trees, nodes and sandboxes have in common."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, PrivateAttr

from treesearch.errors import InvalidRequest
from treesearch.models.actions import as_files
from treesearch.sdk.transport import Transport

ActionLike = str | Sequence[str] | Mapping[str, Any]
"""A shell line, a program with its arguments, or any action as the API has it."""


class Handle(BaseModel):
    """A record as it was last fetched, with the operations on what it describes."""

    id: str
    _transport: Transport = PrivateAttr()
    _route: ClassVar[str]

    @classmethod
    def _bind(cls, transport: Transport, record: dict[str, Any]) -> Self:
        handle = cls.model_validate(record)
        handle._transport = transport
        return handle

    def _load(self, record: dict[str, Any]) -> Self:
        self.__dict__.update(self._bind(self._transport, record).__dict__)
        return self

    async def _call(self, method: str, route: str = "", body: Any = None, /, **query: Any) -> Any:
        return await self._transport.call(method, f"{self._route}/{self.id}{route}", body, **query)

    def _chunks(self, route: str, /, **query: Any) -> AsyncGenerator[bytes, None]:
        return self._transport.chunks("GET", f"{self._route}/{self.id}{route}", **query)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self._bind(self._transport, self.model_dump())


def as_action(action: ActionLike, **options: Any) -> dict[str, Any]:
    if isinstance(action, Mapping):
        files = action.get("write")
        return {**options, **action} | ({"write": as_files(files)} if isinstance(files, Mapping) else {})
    if isinstance(action, str | list | tuple):
        return {"run": action, **options}
    raise InvalidRequest(f"an action is a shell line, a list of arguments or a dict, not {type(action).__name__}")


def id_of(thing: Handle | str) -> str:
    return thing if isinstance(thing, str) else thing.id


def given(**fields: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in fields.items() if value is not None}
