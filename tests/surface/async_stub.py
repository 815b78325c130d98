"""The types of `AsyncClient` and of what it gives, made from the SDK's source, which has the types of `Client`."""

import ast
import re
import subprocess
import sys

from tests.surface.public import CHECKOUT

FILE = CHECKOUT / "treesearch/sdk/async_types.pyi"
_HEADER = """\
# `make surface` writes this file from the SDK's operations. Do not edit it.
# Each class extends its blocking twin, so that a function which takes a `Node` takes an `AsyncNode` too.
# mypy: disable-error-code="override, assignment"

from collections.abc import Awaitable
from treesearch.sdk.client import Log, _Operations
from treesearch.sdk.scores import Score
from treesearch.sdk.tree import Tree
"""
_CLASSES = {
    "client": ("_Operations", ""),
    "tree": ("Tree", "root: AsyncNode"),
    "node": ("Node", ""),
    "sandbox": ("Sandbox", "__enter__: None  # Only `async with` can close it."),
}
"""By module: the class, and what its twin has besides operations."""


def current():
    imports, classes = [], []
    for module, (name, extra) in _CLASSES.items():
        body = ast.parse(FILE.with_name(f"{module}.py").read_text()).body
        imports += [ast.unparse(each) for each in body if isinstance(each, ast.Import | ast.ImportFrom)]
        [kind] = [each for each in body if getattr(each, "name", "") == name]
        members = [extra, *(_awaited(each) for each in kind.body if _decorators(each) & {"operation", "streaming"})]
        classes += [f"class Async{name.lstrip('_')}({name}):", *(f"    {member}" for member in members)]
    text = _HEADER + "\n".join(imports + classes)
    # The first pass merges repeated imports, so that the second can drop those that are unused.
    fix = ["check", "--fix", "--config", "lint.isort.split-on-trailing-comma = false", "--select"]
    for tidy in ([*fix, "I"], [*fix, "F401,I"], ["format"]):
        command = [sys.executable, "-m", "ruff", *tidy, "--quiet", "--stdin-filename", FILE]
        text = subprocess.check_output(command, input=text, text=True, cwd=CHECKOUT)
    return text


def _decorators(member):
    return set(map(ast.unparse, getattr(member, "decorator_list", ())))


def _awaited(method):
    """Nodes that the caller gives may be of either kind. Those that it is given, or called back with, are async."""
    for each in ast.walk(method.args):
        if isinstance(each, ast.arg) and each.annotation:
            hint = _unquoted(each.annotation).replace("Callable[[Node]", "Callable[[AsyncNode]")
            scorer = "Callable[[AsyncNode], Awaitable[Score | float] | Score | float]"
            each.annotation = ast.Name(scorer if hint == "Scorer" else hint)
    returns = re.sub(r"\b(Node|Sandbox|Tree)\b", r"Async\1", _unquoted(method.returns))
    keyword = "def" if "streaming" in _decorators(method) else "async def"
    return f"{keyword} {method.name}({ast.unparse(method.args)}) -> {returns}: ..."


def _unquoted(annotation):
    """A stub needs no forward references. Only a `Literal` keeps its quotes."""
    text = ast.unparse(annotation)
    return text if "Literal" in text else text.replace("'", "")
