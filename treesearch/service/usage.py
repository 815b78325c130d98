"""df: what each project stores, and what every file of the data directory is for."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from storage.concurrency import in_thread
from treesearch.context import Context
from treesearch.errors import Damaged, Unreachable
from treesearch.lineage import Lineage
from treesearch.models.usage import DiskPart, DiskReport, DiskUsage
from vmm import bootimage

_FREED_BY = {
    "trees": "treesearch delete, or treesearch prune",
    "templates": "treesearch template rm, once their trees are deleted; base stays",
    "build cache": "treesearch template prune",
    "layer cache": "a lower layer_cache_mib setting",
    "unreferenced blobs": "treesearch gc",
    "database": "treesearch delete, or treesearch prune --purge",
    "memory images": "treesearch gc, but for those in use and one of base",
    "scratch": "treesearch pause or treesearch rm: it is what running guests have written",
    "uploads": "the request that each is for, or a restart",
    "reserve": "the server itself, when the disk is full",
    "other": "nothing: it is the key, the locks and the folders",
}
_PLACES = {
    "blobs": r"store/blobs/.+",
    "layer cache": r"store/cache/.+",
    "build cache": r"images(-[^/]+)?/.+",
    "database": r"lineage\.db.*",
    "memory images": r"run/([0-9a-f]{32}|image-.+)",
    "scratch": r"(run|store/staging)/.+",
    "uploads": r"uploads/.+",
    "reserve": r"reserve",
}
"""The first that matches a path. A folder's ends in a slash."""


class UsageService:
    def __init__(self, context: Context) -> None:
        self._lineage, self._blobs, self._data_dir = context.lineage, context.worker.blobs, context.settings.data_dir

    async def of_server(self, project: str | None = None) -> DiskUsage:
        """The whole disk, with one project or with all."""
        usage = await self.of_project(project)
        usage.disk = await self._disk()
        return usage

    async def of_project(self, name: str | None) -> DiskUsage:
        def read(lineage: Lineage) -> DiskUsage:
            projects = [lineage.projects.get(name)] if name else lineage.projects.all()
            return DiskUsage(projects=[*map(lineage.usage.of_project, projects)], largest=lineage.usage.largest(name))

        return await self._lineage.read(read)

    async def _disk(self) -> DiskReport:
        # Files first, then pins, then rows: in the order that a new blob gets them, so it never looks unreferenced.
        sizes, blobs = await in_thread(_measure, self._data_dir)
        pinned, rest, of_templates = await self._blobs.pinned(), "templates", set[str]()
        with suppress(Damaged, Unreachable):  # Then any blob may be a template's.
            manifests = await self._lineage.read(lambda lineage: lineage.templates.manifests())
            of_templates = await self._blobs.needed(list(manifests.values()))
            rest = "unreferenced blobs"

        def share_out(lineage: Lineage) -> None:
            """A blob that several hold counts for the first."""
            trees, builds = map(lineage.usage.stored_by_trees, (False, True))
            holders = {"templates": of_templates, "trees": trees, "build cache": builds, "scratch": pinned}
            for digest, size in blobs.items():
                sizes[next((part for part, held in holders.items() if digest in held), rest)] += size

        await self._lineage.read(share_out)
        cache = bootimage.cache_dir()
        return DiskReport(
            data_dir=str(self._data_dir),
            parts=[DiskPart(name=name, bytes=sizes[name], freed_by=how) for name, how in _FREED_BY.items()],
            total_bytes=sizes.total(),
            free_bytes=shutil.disk_usage(self._data_dir).free,
            guest_cache=str(cache),
            guest_cache_bytes=await in_thread(lambda: sum(size for _, size, _ in _walk(cache))),
        )


def _measure(data_dir: Path) -> tuple[Counter[str], Counter[str]]:
    """The bytes of each part but the blobs, and those of each blob."""
    sizes, blobs, repacked = Counter[str](), Counter[str](), {}
    for path, size, target in _walk(data_dir):
        inner = path.removeprefix("host/")  # A cluster's host may share the folder.
        place = next((name for name, pattern in _PLACES.items() if re.fullmatch(pattern, inner)), "other")
        if place != "blobs":
            sizes[place] += size
            continue
        blobs[digest := os.path.basename(path)] += size
        if target:
            repacked[digest] = target
    for digest, smaller in repacked.items():
        blobs[digest] += blobs.pop(smaller, 0)
    return sizes, blobs


def _walk(top: Path) -> Iterator[tuple[str, int, str | None]]:
    """Each path under `top`, the disk that it takes, and where it leads if it is a link. Files come and go meanwhile.

    Images come before the folders of guests, so an image counts as such even if a guest has a hard link to it.
    """
    waiting, linked = [""], set()
    while waiting:
        folder = waiting.pop()
        with suppress(OSError), os.scandir(top / folder) as entries:
            yield folder, (top / folder).stat().st_blocks * 512, None
            for entry in entries:
                with suppress(OSError):
                    if (path := folder + entry.name).endswith("run/disks"):  # A mount, which stores nothing.
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        waiting.insert(len(waiting) if entry.name.startswith("image-") else 0, f"{path}/")
                    elif ((found := entry.stat(follow_symlinks=False)).st_dev, found.st_ino) not in linked:
                        if found.st_nlink > 1:
                            linked.add((found.st_dev, found.st_ino))
                        yield path, found.st_blocks * 512, os.readlink(entry) if entry.is_symlink() else None
