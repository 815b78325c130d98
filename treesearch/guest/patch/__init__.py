"""Unified diffs, as git, diff and language models write them. What cannot be known to be right is refused."""

from treesearch.guest.patch.changes import BadPatch
from treesearch.guest.patch.draft import apply_patch
from treesearch.guest.patch.hunks import apply
from treesearch.guest.patch.parser import parse
from treesearch.guest.patch.work_tree import within

__all__ = ["BadPatch", "apply", "apply_patch", "parse", "within"]
