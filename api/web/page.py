"""The page's files, served or joined into one that needs no server, and what a browser may let them do."""

import base64
import json
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from treesearch.errors import NotFound
from treesearch.exports.page_data import element

router = APIRouter(include_in_schema=False)

STATIC = Path(__file__).with_name("static")
STRICT = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
"""The last makes a browser refuse any string as markup, so a slip in the page cannot let a guest's output in."""

_SERVED = f"{STRICT}; script-src 'self'; connect-src 'self'"
_PAGE_POLICY = f"{_SERVED}; style-src 'self'; frame-src 'self'; frame-ancestors 'none'"
# xterm.js writes its own style sheets, so it has a frame to itself.
_TERMINAL_POLICY = f"{_SERVED}; style-src 'self' 'unsafe-inline'; frame-ancestors 'self'"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".txt": "text/plain"}
_FILES = {str(path.relative_to(STATIC)): path for path in STATIC.rglob("*") if path.suffix in _TYPES}


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> FileResponse:
    return await static("index.html")


@router.get("/static/{name:path}")
async def static(name: str) -> FileResponse:
    if name not in _FILES:
        raise NotFound(f"the browser has no file {name!r}")
    headers = {
        "Content-Security-Policy": _TERMINAL_POLICY if name == "terminal.html" else _PAGE_POLICY,
        "Cross-Origin-Opener-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return FileResponse(_FILES[name], headers=headers, media_type=_TYPES[_FILES[name].suffix])


def offline(tree_data: Iterator[str]) -> Iterator[str]:
    nonce = secrets.token_hex(16)
    head, _, tail = re.split(r"<!-- /?files -->", _read("index.html"))
    modules = {path.name: _module(path.name) for path in sorted(STATIC.glob("*.js"))}
    policy = f"{STRICT}; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    yield f"""{head}<meta http-equiv="Content-Security-Policy" content="{policy}">
<style nonce="{nonce}">{_read("theme.css")}{_read("layout.css")}</style>
<script nonce="{nonce}">{_read("vendor/d3.js")}</script>
<script nonce="{nonce}" type="importmap">{json.dumps({"imports": modules})}</script>
<script nonce="{nonce}" type="module">import "main.js"</script>
"""
    yield from element("licences", [json.dumps(_read("vendor/LICENSES.txt"))])
    yield from tree_data
    yield tail


def _read(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _module(name: str) -> str:
    """A module at a data: address has no folder, so its imports go by the bare names in the import map."""
    source = _read(name).replace(' from "./', ' from "')
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
