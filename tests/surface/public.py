"""What is public, read from the code. The listing and the reference are both made from this."""

import asyncio
import dataclasses
import inspect
import re
import tempfile
from collections import abc
from enum import Enum, EnumType
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import typer
from fastapi import APIRouter
from pydantic import BaseModel

import treesearch
from api import e2b
from api.app import create_app
from api.cli import app as command_line
from api.middleware.keys import Keys
from treesearch import algorithms
from treesearch.algorithms.chat import ChatPolicy
from treesearch.service import Service
from treesearch.settings import Settings

CHECKOUT = Path(__file__).parents[2]
PACKAGES = "api", "treesearch", "vmm", "storage", "envd"

EXPORTS = {
    **{f"treesearch.{name}": getattr(treesearch, name) for name in treesearch.__all__},
    **{f"treesearch.algorithms.{name}": getattr(algorithms, name) for name in algorithms.__all__},
    "treesearch.algorithms.chat.ChatPolicy": ChatPolicy,
}
ASYNC_ALIASES = "AsyncNode", "AsyncSandbox", "AsyncTree", "algorithms.AsyncSearch"
"""At run time, these are `Node`, `Sandbox`, `Tree` and `Search`."""
INTERNAL = {
    "Observation": {"clipped", "of"},
    "Search": {"child", "claim", "ended", "is_open", "recover", "score", "solved"},
    "TreesearchError": {"from_json", "to_json"},
}
"""Members that other modules of ours use, and so have no underscore."""
_PROTOCOLS = "__call__", "__enter__", "__aenter__"


def is_error(thing):
    return inspect.isclass(thing) and issubclass(thing, Exception)


def members(kind):
    """The methods and properties that we gave a class. Errors have only those of their base."""
    found = {}
    for owner in [kind] if is_error(kind) else reversed(kind.__mro__):
        for name, member in vars(owner).items() if owner.__module__.startswith("treesearch") else ():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            ours = inspect.isfunction(function) and function.__module__.startswith("treesearch")
            if ours and (name[0] != "_" or name in _PROTOCOLS) and name not in INTERNAL.get(owner.__name__, ()):
                found[name] = member
    return found


def fields(kind):
    """By name: the type and the description."""
    if issubclass(kind, BaseModel):
        return {name: (field.annotation, field.description or "") for name, field in kind.model_fields.items()}
    return {each.name: (each.type, "") for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}


def constructor(kind):
    """None for what callers are given and never make."""
    given = issubclass(kind, Exception | BaseModel | algorithms.Outcome | treesearch.Regraded)
    return None if given or kind is algorithms.Sampler else kind.__init__


def signature(function):
    """As a caller of `Client` sees it: without `self`, and with every type resolved."""
    hints = get_type_hints(inspect.unwrap(function), localns=vars(treesearch))
    returns = hints.get("return")
    if get_origin(returns) is abc.AsyncGenerator:
        returns = abc.Iterator[get_args(returns)[0]]
    elif function is treesearch.local:
        returns = get_args(returns)[0]
    given = [each for name, each in inspect.signature(function).parameters.items() if name != "self"]
    return inspect.Signature([each.replace(annotation=hints[each.name]) for each in given], return_annotation=returns)


def spelled(hint):
    """A type, alike in every version of Python and without the modules that we are free to move."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return spelled(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(spelled, arguments)))
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if isinstance(hint, list):
        return f"[{', '.join(map(spelled, hint))}]"
    if origin:
        return f"{origin.__name__}[{', '.join(map(spelled, arguments))}]"
    return "None" if hint in (None, NoneType) else getattr(hint, "__name__", None) or hint._name


def commands(command=None, name="treesearch"):
    """By their full names, groups included."""
    command = command or typer.main.get_command(command_line)
    found = {name: command}
    for word, below in getattr(command, "commands", {}).items():
        found |= {} if below.hidden else commands(below, f"{name} {word}")
    return found


def kind_of(parameter):
    """The type of a command's option or argument."""
    return parameter.type_descriptor.annotation


def choices(parameter):
    if get_origin(kind := kind_of(parameter)) is Literal:
        return list(get_args(kind))
    return [each.value for each in kind] if isinstance(kind, EnumType) else []


def plain(value):
    return value.value if isinstance(value, Enum) else str(value) if isinstance(value, Path) else value


def default_of(setting):
    if setting == "data_dir":  # Its factory looks at this user's home.
        return "~/.local/share/treesearch"
    default = Settings.model_fields[setting].get_default(call_default_factory=True)
    return default.get_secret_value() if hasattr(default, "get_secret_value") else plain(default)


def variables():
    """Those that the source names, other than the settings."""
    sources = (path.read_text() for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py"))
    named = {name for source in sources for name in re.findall(r"\bTREESEARCH_[A-Z0-9_]+", source)}
    return sorted(named - {f"TREESEARCH_{name.upper()}" for name in Settings.model_fields})


@cache
def application():
    async def describe(folder):
        async with Service.open(Settings(data_dir=folder, repository=None), with_vms=False) as service:
            return create_app(service, Keys(service.projects, "key"))

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(describe(Path(folder)))


@cache
def openapi() -> dict[str, Any]:
    return application().openapi()


def routes():
    """Our own, by method and path."""
    return {
        f"{method.upper()} {path}": operation
        for path, operations in openapi()["paths"].items()
        for method, operation in operations.items()
    }


def e2b_routes():
    """Their fields are E2B's to define, and its own SDKs test them."""
    modules = filter(inspect.ismodule, vars(e2b).values())
    routers = [each for module in modules for each in vars(module).values() if isinstance(each, APIRouter)]
    found = {(route.path, method) for router in routers for route in router.routes for method in route.methods}
    return [f"{method} {path}" for path, method in sorted(found)]
