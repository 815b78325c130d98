"""Live VMs as cursors on a tree."""

from treesearch.sandboxes.history import History, RecordedAction
from treesearch.sandboxes.manager import Access, Sandboxes

__all__ = ["Access", "History", "RecordedAction", "Sandboxes"]
