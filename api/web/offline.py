"""The browser and one tree, as a single file that needs no server."""

import base64
import json
import re
import secrets
from collections.abc import Iterator

from api.web.files import STATIC, STRICT
from treesearch.exports.page_data import element


def page(tree_data: Iterator[str]) -> Iterator[str]:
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
