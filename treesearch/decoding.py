"""The one place where a file that a user or a grader saved becomes text."""

import codecs
import json
import re

import webencodings


def decode(data: bytes, encoding: str = "utf-8") -> str:
    """A byte-order mark of UTF-8 or UTF-16 overrides `encoding`, and every line ending becomes a newline.

    Raises `UnicodeDecodeError`, which is a `ValueError`.
    """
    # Python's codec of that name: to the web, "latin-1" and "ascii" mean Windows-1252.
    text, _ = webencodings.decode(data, webencodings.Encoding(encoding, codecs.lookup(encoding)), errors="strict")
    return re.sub(r"\r\n?", "\n", text)


def decode_json(data: bytes) -> str:
    """As `json.loads` decodes: UTF-8, UTF-16 or UTF-32, with or without a mark. It suits a bare number too."""
    return data.decode(json.detect_encoding(data))
