"""Unified diffs, as git, diff and language models write them. What cannot be known to be right is refused."""

from treesearch.worker.patches.changes import BadPatch
from treesearch.worker.patches.draft import plan
from treesearch.worker.patches.folder import GuestFolder
from treesearch.worker.patches.placing import apply
from treesearch.worker.patches.reading import parse

__all__ = ["BadPatch", "GuestFolder", "apply", "parse", "plan"]
