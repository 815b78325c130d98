"""The public surface changes only on purpose, and the manual's reference covers all of it."""

import inspect
import re
from typing import get_args

import pytest
from pydantic import BaseModel

import treesearch
from tests.surface import listing, public, reference
from treesearch import errors


def test_the_surface_is_as_listed():
    if changes := listing.report(*listing.compare(listing.FILE.read_text(), listing.current())):
        pytest.fail(f"{changes}`make surface` rewrites {listing.FILE.name} and the reference.", pytrace=False)


def test_the_reference_is_current_and_describes_everything():
    for path, text in reference.pages().items():
        assert path.read_text() == text, f"{path.name} is out of date; run `make surface`"
        wanting = [line for line in text.splitlines() if reference.UNDESCRIBED in line]
        assert not wanting, "give these a docstring, a help text or a description, then run `make surface`"


def test_every_variable_and_adapter_is_in_the_manual():
    settings, sdk = ((public.CHECKOUT / "docs" / name).read_text() for name in ("commands.md", "sdk.md"))
    assert [name for name in public.variables() if f"`{name}`" not in settings] == []
    adapters = re.findall(r"^adapter treesearch\.adapters\.(\S+)", listing.current(), re.MULTILINE)
    assert adapters and [name for name in adapters if f"`{name}`" not in sdk] == []


def test_whatever_the_sdk_gives_or_raises_is_exported():
    """Or callers would import it from a module that is free to move."""

    def records(hint):
        own = {hint} if inspect.isclass(hint) and not get_args(hint) and issubclass(hint, BaseModel) else set()
        return own.union(*map(records, get_args(hint)))

    classes = set(filter(inspect.isclass, public.EXPORTS.values()))
    hints = [hint for kind in classes for hint, _ in public.fields(kind).values()]
    methods = [each for kind in classes for each in public.members(kind).values() if callable(each)]
    hints += [public.signature(each).return_annotation for each in methods]
    given = set().union(*map(records, hints), filter(public.is_error, vars(errors).values()))
    assert treesearch.Timings in given and given - classes == set()


LISTED = """
method Node.expand
    1 actions: list, required
    rule: 'uct' | 'puct' = 'uct'
    steps: [Run | Write]
    returns -> list[Node]
"""


@pytest.mark.parametrize(
    "old, new, broken",
    [
        ("    returns", "    more: int = 0\n    returns", False),
        ("\nmethod", "\nmethod Node.other\n    1 path: str, required\nmethod", False),
        ("| 'puct'", "| 'puct' | 'new'", False),
        ("list, required", "list = []", False),
        ("Write]", "Write | Noop]", False),
        ("Run | Write]", "Run | Noop]", True),
        ("[Run | Write]", "Run | Write", True),
        ("    returns", "    more: int, required\n    returns", True),
        ("1 actions", "1 steps", True),
        ("1 actions", "2 actions", True),
        (" | 'puct'", "", True),
        ("= 'uct'", "= 'puct'", True),
        (" = 'uct'", ", required", True),
        ("list[Node]", "list[Node] | None", True),
        ("Node.expand", "Node.grow", True),
    ],
)
def test_an_addition_is_told_from_a_break(old, new, broken):
    message = listing.report(*listing.compare(LISTED, LISTED.replace(old, new)))
    assert message.startswith("BREAKS" if broken else "Additions")
