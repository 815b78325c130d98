"""Unified diffs, as git, diff and language models write them. What cannot be known to be right is refused."""
