"""What may still be stored: by a tree's budget, by its project's quota, and on the server's disk."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from storage.space import DiskSpace
from treesearch.errors import BudgetSpent
from treesearch.lineage import Lineage
from treesearch.settings import Settings
from treesearch.worker import Allowance
from treesearch.worker.error_mapping import translating


class ByteLimits:
    def __init__(self, settings: Settings, lineage: Lineage) -> None:
        self._lineage, self._space = lineage, DiskSpace(settings.data_dir, settings.min_disk_mib << 20)

    def of_project(self, name: str) -> Allowance | None:
        if not (project := self._lineage.projects.with_byte_quota(name)):
            return None
        return _left(project.max_bytes or 0, project.bytes, "the project's max_bytes quota")

    def of_tree(self, tree: str, uncounted: int = 0) -> Allowance | None:
        """The tighter of its own budget and its project's quota, less what is stored for it and has no node yet."""
        budget, spent = self._lineage.trees.allowance(tree)
        own = _left(budget["bytes"], spent["bytes"], "the tree's bytes budget") if "bytes" in budget else None
        left = min(filter(None, [own, self.of_project(spent["project"])]), key=lambda each: each.bytes, default=None)
        return left and Allowance(left.bytes - uncounted, left.name)

    def require_quota(self, project: str, size: int = 1) -> None:
        """That the project can store `size` more bytes."""
        _require(self.of_project(project), size)

    def scratch(self, project: str, path: Path, earlier: int = 0, temporary: bool = False) -> IO[bytes]:
        """A file that takes only what could then be stored, after `earlier` bytes. Closing ends a `temporary` one."""
        left = self.of_project(project)

        def require(size: int) -> None:
            _require(left, earlier + size)
            with translating():
                self._space.require(earlier + size, needed=size)

        return _BoundedFile(path, require, temporary)


class _BoundedFile(io.BufferedRandom):
    def __init__(self, path: Path, require: Callable[[int], None], temporary: bool) -> None:
        self._path, self._require, self._temporary = path, require, temporary
        super().__init__(io.FileIO(str(path), "x+"))

    def write(self, data: Any, /) -> int:
        self._require(self.tell() + len(data))
        return super().write(data)

    def close(self) -> None:
        if self._temporary:
            self._path.unlink(missing_ok=True)
        super().close()


def _require(left: Allowance | None, size: int) -> None:
    if left and left.bytes < size:
        problem = f"has {left.bytes} bytes left, and this needs at least {size}" if left.bytes > 0 else "is spent"
        raise BudgetSpent(f"{left.name} {problem}; prune or delete something, or have the quota raised")


def _left(limit: float, spent: int, name: str) -> Allowance:
    return Allowance(int(limit) - spent, f"{name} of {limit:.0f}")
