"""Everything that the service refuses or fails at. A command that fails in a guest is an observation, not an error."""

from typing import Any, ClassVar


class TreesearchError(Exception):
    """`code` is the HTTP status, and `type` a name that stays the same in every release."""

    code: int = 500
    type: str = "internal"
    results: "list[Any] | None" = None
    """When one item of an `expand` raised this, every item's node or error, in order."""

    _by_type: ClassVar["dict[str, Any]"] = {}

    def __init_subclass__(cls) -> None:
        cls._by_type.setdefault(cls.type, cls)

    @property
    def message(self) -> str:
        return str(self)

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "type": self.type, "message": self.message}

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "TreesearchError":
        error: TreesearchError = cls._by_type.get(body["type"], TreesearchError)(body["message"])
        error.code, error.type = body["code"], body["type"]
        return error


class InvalidRequest(TreesearchError):
    code, type = 400, "invalid_request"


class Unauthorized(TreesearchError):
    code, type = 401, "unauthorized"


class Forbidden(TreesearchError):
    code, type = 403, "forbidden"


class NotFound(TreesearchError):
    code, type = 404, "not_found"


class Conflict(TreesearchError):
    """The request clashes with an earlier one, or with the present state."""

    code, type = 409, "conflict"


class NodeTerminal(Conflict):
    type = "terminal"


class BudgetSpent(Conflict):
    type = "budget_spent"


class Cancelled(Conflict):
    type = "cancelled"


class Incompatible(Conflict):
    """The data needs another monitor, another CPU or a newer release."""

    type = "incompatible"


class NodePruned(TreesearchError):
    """The node's record remains, but not its snapshot."""

    code, type = 410, "pruned"


class TooLarge(InvalidRequest):
    code, type = 413, "too_large"


class BuildFailed(InvalidRequest):
    """A step of a template's build failed, or the template never became ready."""

    code, type = 422, "build_failed"


class Busy(TreesearchError):
    """Try again later."""

    code, type = 429, "busy"


class Damaged(TreesearchError):
    """A stored layer is missing or fails its checksum."""

    type = "damaged"


class GuestDied(TreesearchError):
    """The guest panicked, powered off, hung or broke the protocol."""

    code, type = 502, "guest_died"


class Unreachable(TreesearchError):
    """The server, or something that it depends on, does not answer."""

    code, type = 503, "unreachable"


class NoSpace(TreesearchError):
    code, type = 507, "no_space"
