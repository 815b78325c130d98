"""Live VMs as cursors on a tree. `state.py` has the state machine and the lock order, and `manager.py` the verbs."""

from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec
from treesearch.sandboxes.history import History, RecordedAction
from treesearch.sandboxes.manager import SandboxManager, VmEnded

__all__ = ["History", "RecordedAction", "SandboxManager", "SandboxRow", "SandboxSpec", "VmEnded"]
