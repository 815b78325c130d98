"""The one place where a file that a user or a grader saved becomes text."""

import codecs
import json
import re
from pathlib import Path

import webencodings

from treesearch.errors import InvalidRequest
from treesearch.local_files import open_file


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


def read_text(path: Path) -> str:
    """Raises `NotFound` or `InvalidRequest`, with the file's name and the cause."""
    with open_file(path) as file:
        data = file.read()
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
