"""A value in every form that it offers, by the `_repr_*_` protocol that notebooks use."""

from __future__ import annotations

import json
import sys
from binascii import b2a_base64
from contextlib import suppress
from typing import Any

_FORMATS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
}


def formats(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"text": str.__str__(value) if isinstance(value, str) else repr(value)}
    if _is_instance(value, "matplotlib.figure", "Figure"):
        from . import figures

        found["png"] = _plain(figures.png(value))
        with suppress(Exception):  # The picture is worth having whatever the axes hold.
            found["chart"] = _plain(figures.chart(value))
        return found
    if isinstance(value, (dict, list)):
        with suppress(Exception):
            found["json"] = _plain(value)
    if _is_instance(value, "pandas", "DataFrame"):
        with suppress(Exception):
            found["data"] = _plain({str(name): column.tolist() for name, column in value.items()})
    for form in _FORMATS.values():
        if (content := _call_repr(value, f"_repr_{form}_")) is not None:
            found[form] = content
    bundle = _call_repr(value, "_repr_mimebundle_", include=None, exclude=None)
    for kind, content in bundle.items() if isinstance(bundle, dict) else ():
        if kind == "text/plain" or kind in _FORMATS:
            found[_FORMATS.get(kind, "text")] = content
        else:
            found.setdefault("extra", {})[kind] = content
    return found


def _call_repr(value: Any, method: str, **arguments: Any) -> Any:
    if hasattr(type(value), method):
        with suppress(Exception):
            content = getattr(value, method)(**arguments)
            return _plain(content[0] if isinstance(content, tuple) else content)  # A second item is metadata.
    return None


def _plain(value: Any) -> Any:
    """As strict JSON can hold it: NaN and the infinities become null."""
    return json.loads(json.dumps(value, default=_simplified), parse_constant=lambda _: None)


def _simplified(value: Any) -> Any:
    if isinstance(value, bytes):
        return b2a_base64(value, newline=False).decode()
    return value.tolist() if hasattr(type(value), "tolist") else str(value)


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
