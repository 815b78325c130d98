"""Inspect AI's sandbox type `treesearch`. Inspect loads this package by its entry point."""

from importlib.util import find_spec

if not find_spec("inspect_ai"):
    raise ModuleNotFoundError("this adapter needs Inspect AI; install treesearch with its `inspect` extra")

from treesearch.adapters.inspect.config import TreesearchConfig
from treesearch.adapters.inspect.environment import TreesearchSandbox

__all__ = ["TreesearchConfig", "TreesearchSandbox"]
