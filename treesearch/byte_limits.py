"""What may still be stored: by a tree's budget, by its project's quota, and on the server's disk."""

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
        if (left := self.of_project(project)) and left.bytes < size:
            problem = f"has {left.bytes} bytes left, and this needs at least {size}" if left.bytes > 0 else "is spent"
            raise BudgetSpent(f"{left.name} {problem}; prune or delete something, or have the quota raised")

    def require_room(self, project: str, size: int) -> None:
        """For scratch files that have grown to `size`. What they hold is yet to be stored, so as much must be left."""
        self.require_quota(project, size)
        with translating():
            self._space.require(size, size)


def _left(limit: float, spent: int, name: str) -> Allowance:
    return Allowance(int(limit) - spent, f"{name} of {limit:.0f}")
