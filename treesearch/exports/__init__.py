"""A tree as training data or as a graph. Each format is a generator of text, to be run in a thread."""

from enum import StrEnum


class Format(StrEnum):
    jsonl = "jsonl"
    atif = "atif"
    preferences = "preferences"
    advantages = "advantages"
    graphml = "graphml"
    dot = "dot"
    html = "html"
