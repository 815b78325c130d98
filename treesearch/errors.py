"""Everything that the service refuses or fails at. A command that fails in a guest is an observation, not an error."""

from typing import Any, ClassVar


class TreesearchError(Exception):
    """The base of every error. It has a `message`, the HTTP status as `code`, and a `type` that never changes."""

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
    """Malformed, or a command that names a folder or a user which its template lacks."""

    code, type = 400, "invalid_request"


class Unauthorized(TreesearchError):
    """No valid key."""

    code, type = 401, "unauthorized"


class Forbidden(TreesearchError):
    """Not allowed for this key or this template, or refused by a registry."""

    code, type = 403, "forbidden"


class NotFound(TreesearchError):
    """No such id, name or file."""

    code, type = 404, "not_found"


class Conflict(TreesearchError):
    """The request clashes with an earlier one, or with the present state."""

    code, type = 409, "conflict"


class NodeTerminal(Conflict):
    """The node is marked terminal, so it gets no children."""

    type = "terminal"


class BudgetSpent(Conflict):
    """One of the tree's budgets is spent."""

    type = "budget_spent"


class Cancelled(Conflict):
    """The batch was cancelled, the caller hung up, or the server stopped during a build."""

    type = "cancelled"


class Incompatible(Conflict):
    """The data needs another monitor, another CPU, a newer release, or a guest with a newer envd."""

    type = "incompatible"


class NodePruned(TreesearchError):
    """The node's record remains, but not its snapshot."""

    code, type = 410, "pruned"


class NodeLost(NodePruned):
    """Its host died before the node was uploaded. Only one whose action did not `wait_for_upload` can be."""

    type = "lost"


class TooLarge(InvalidRequest):
    """Over a size limit."""

    code, type = 413, "too_large"


class BuildFailed(InvalidRequest):
    """A step of a template's build failed, or the template never became ready."""

    code, type = 422, "build_failed"


class Busy(TreesearchError):
    """No room now; try again later."""

    code, type = 429, "busy"


class Damaged(TreesearchError):
    """A stored layer is missing or fails its checksum."""

    type = "damaged"


class GuestDied(TreesearchError):
    """The guest panicked, powered off, hung or broke the protocol."""

    code, type = 502, "guest_died"


class HostLost(GuestDied):
    """The host that ran the guest has gone down, or has left its cluster."""

    type = "host_lost"


class Unreachable(TreesearchError):
    """The server, or something that it depends on, does not answer."""

    code, type = 503, "unreachable"


class NoSpace(TreesearchError):
    """The server's disk or the guest's is full."""

    code, type = 507, "no_space"


def unexpected(error: Exception) -> TreesearchError:
    """What a caller is told of a bug. The text stays in the log, since it may hold a secret."""
    return TreesearchError(f"unexpected {type(error).__name__}; the server's log has the details")
