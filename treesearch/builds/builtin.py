"""The templates that the server makes by itself: `base`, and a larger one for E2B's code interpreter."""

import asyncio
import hashlib

from treesearch.builds.shared import SharedWork
from treesearch.context import Context
from treesearch.errors import Busy

CODE_INTERPRETER = "code-interpreter-v1"

_PACKAGES = ("python3-matplotlib", "python3-numpy", "python3-pandas", "python3-pip")
# Let pip install where a running context will look. Then have matplotlib list its fonts, and fill the page cache.
_WARM_UP = """
rm /usr/lib/python3*/EXTERNALLY-MANAGED
sudo -Hu user sh -c 'mkdir -p "$(python3 -m site --user-site)"; python3 -c "import matplotlib.pyplot, pandas"'
"""
_WAIT_SECONDS = 10
"""E2B's SDKs try four times within one timeout of 60 seconds, and only the last answer reaches the caller."""
_MARK = "built-in:"


class BuiltinTemplates:
    def __init__(self, context: Context, shared: SharedWork) -> None:
        self._context, self._shared, self._templates = context, shared, context.lineage.templates
        self._building: asyncio.Task[object] | None = None

    async def renew_base(self, version: str) -> None:
        await self._shared.ensure_template("base", version, self._context.worker.vms.base)

    async def ensure_code_interpreter(self, project: str) -> None:
        """Raises `Busy` while it is being built. A template of the user's own under that name is left alone."""
        recipe = self._templates.get("base").version, _PACKAGES, _WARM_UP
        version = _MARK + hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
        present = self._templates.find(CODE_INTERPRETER, project)
        if present and (present.version == version or not present.version.startswith(_MARK)):
            return
        if not (build := self._building) or (build.done() and not build.exception()):
            vms = self._context.worker.vms
            work = self._shared.ensure_template(CODE_INTERPRETER, version, lambda: vms.base(_PACKAGES, _WARM_UP))
            build = self._building = self._context.background.start(work)
        await asyncio.wait([build], timeout=_WAIT_SECONDS)
        if not build.done():
            raise Busy(
                f"{CODE_INTERPRETER} is being built, which takes some minutes the first time; the build goes on, "
                "so try again"
            )
        if self._building is build:  # A failure is told once, and then the build is tried again.
            self._building = None
        build.result()
