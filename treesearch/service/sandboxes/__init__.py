"""Live VMs as cursors on a tree."""

from treesearch.service.sandboxes.history import History, RecordedAction
from treesearch.service.sandboxes.sandboxes import Access, Sandboxes

__all__ = ["Access", "History", "RecordedAction", "Sandboxes"]
