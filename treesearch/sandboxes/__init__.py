"""Live VMs as cursors on a tree."""

from treesearch.sandboxes.history import History, RecordedAction
from treesearch.sandboxes.manager import SandboxAccess, SandboxManager

__all__ = ["History", "RecordedAction", "SandboxAccess", "SandboxManager"]
