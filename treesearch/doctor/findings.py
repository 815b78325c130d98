"""What a check is, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from treesearch import TreesearchError


@dataclass
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


class CheckFailed(Exception):
    pass


class Inconclusive(Exception):
    """The check could tell nothing either way."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def run_check(name: str, check: Callable[[], str]) -> Finding:
    """A check returns what it saw. Whatever it raises is its own failure, and stops no other."""
    try:
        return Finding(name, "ok", check())
    except Inconclusive as reason:
        return Finding(name, "warning", str(reason))
    except (CheckFailed, TreesearchError) as error:
        return Finding(name, "failed", str(error))
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}")
