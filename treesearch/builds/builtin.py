"""The template that `e2b-code-interpreter` asks for: `base` with more of Debian's packages, built on first use."""

import asyncio
import hashlib
from weakref import WeakKeyDictionary

from treesearch.errors import Busy
from treesearch.service import Service

NAME = "code-interpreter-v1"

_PACKAGES = ("python3-matplotlib", "python3-numpy", "python3-pandas", "python3-pip")
# Let pip install where a running context will look. Then have matplotlib list its fonts, and fill the page cache.
_WARM_UP = """
rm /usr/lib/python3*/EXTERNALLY-MANAGED
sudo -Hu user sh -c 'mkdir -p "$(python3 -m site --user-site)"; python3 -c "import matplotlib.pyplot, pandas"'
"""
_PATIENCE = 10
"""The SDKs try four times within one timeout of 60 seconds, and only the last answer reaches the caller."""
_MARK = "built-in:"

_builds: WeakKeyDictionary[Service, asyncio.Task[None]] = WeakKeyDictionary()


async def ensure_template(service: Service) -> None:
    """Raises `Busy` while the build goes on. A template of the user's own under that name is left alone."""
    templates = service.lineage.templates
    version = (
        _MARK + hashlib.sha256(repr((templates.get("base").version, _PACKAGES, _WARM_UP)).encode()).hexdigest()[:16]
    )
    if (present := templates.find(NAME)) and (present.version == version or not present.version.startswith(_MARK)):
        return
    if not (build := _builds.get(service)) or (build.done() and not build.exception()):
        build = _builds[service] = service.context.background.start(_build(service, version))
    await asyncio.wait([build], timeout=_PATIENCE)
    if not build.done():
        raise Busy(f"{NAME} is being built, which takes some minutes the first time; the build goes on, so try again")
    if _builds.get(service) is build:  # A failure is told once, and then the build is tried again.
        del _builds[service]
    build.result()


async def _build(service: Service, version: str) -> None:
    worker = service.context.worker
    capture = await worker.vms.base(_PACKAGES, _WARM_UP)
    try:
        async with service.lineage.writing():
            service.lineage.templates.add(NAME, version, capture.manifest, capture.blobs, derived=False)
    finally:
        await worker.blobs.release(capture.pin)
