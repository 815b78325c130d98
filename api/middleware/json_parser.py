"""Parses a body of JSON, and refuses what could not be stored or given back.

A large one is parsed a piece at a time. Other threads then get their turns, which one call to the parser would deny
them, and the bulk of it, the actions' metadata, is never all held as Python's objects.
"""

import json
import math
import re
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic_core import from_json, to_json

from treesearch.errors import InvalidRequest
from treesearch.models.fields import MAX_METADATA, TOO_MUCH_METADATA, EncodedJson
from treesearch.models.sizes import json_size

MAX_DEPTH = 64
MAX_NAMES = 1_000_000
PIECE = 1 << 16

_TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep"
_NOT_TEXT = "holds a NUL or a lone surrogate; send bytes as base64"
_IN_STRING = rb'(?>(?:[^"\\]++|\\.)*)'
_STRING_PART, _SPACES, _BARE_VALUE = map(re.compile, (_IN_STRING, rb"[ \t\r\n]*", rb"[\w.+-]*"))


def parse_json(body: bytes) -> Any:
    """No body at all counts as an empty object."""
    if not body or body.isspace():
        return {}
    text = as_utf8(body)
    try:
        return _parse(text, "body", 0) if len(text) <= PIECE else _PieceParser(text).parse()
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(_TOO_DEEP) from None
        if "hex escape" in str(error):
            raise InvalidRequest(f"the body {_NOT_TEXT} ({error})") from None
        raise InvalidRequest(f"the body is not JSON: {error}") from None


def as_utf8(body: bytes) -> bytes:
    """Windows writes files in UTF-16, or with a byte order mark."""
    encoding = json.detect_encoding(body)
    try:
        return body if encoding == "utf-8" else body.decode(encoding).encode()
    except UnicodeError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None


class _PieceParser:
    def __init__(self, text: bytes) -> None:
        self._text, self._at = text, 0
        self._metadata_depth: int | None = None
        """That of the metadata which is being parsed, if any is."""
        self._metadata_bytes = 0

    def parse(self) -> Any:
        try:
            value = self._value("body", 0)
            self._skip(_SPACES)
            if self._at < len(self._text):
                raise ValueError("trailing characters")
        except ValueError as error:  # Its line and column are those within a piece.
            raise ValueError(f"{str(error).partition(' at line')[0]} before byte {self._at + 1:,}") from None
        return value

    def _value(self, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidRequest(_TOO_DEEP)
        if self._take(b"["):
            return self._members([], b"[", b"]", where, depth)
        if self._take(b"{"):
            return self._members({}, b"{", b"}", where, depth)
        return _parse(self._scalar(), where, depth)

    def _members(self, whole: Any, opening: bytes, closing: bytes, where: str, depth: int) -> Any:
        more = not self._take(closing)
        while more:
            start = self._at
            if self._skip(_whole_members(), PIECE):
                if not (part := _parse(opening + self._text[start : self._at - 1] + closing, where, depth)):
                    raise ValueError("expected value")
                self._count_metadata(part, depth)
            else:  # It is larger than a piece, or the last.
                part = self._named_value(where, depth) if opening == b"{" else [self._value(where, depth + 1)]
                more = self._take(b",")
                if not (more or self._take(closing)):
                    raise ValueError(f"expected `,` or `{closing.decode()}`")
            if isinstance(whole, dict):
                whole.update(part)
                _check_size(whole, where)
            else:
                whole += map(_with_encoded_metadata, part) if depth == 1 and where in ("actions", "items") else part
        return whole

    def _named_value(self, where: str, depth: int) -> dict[str, Any]:
        if not (isinstance(name := from_json(self._scalar()), str) and self._take(b":")):
            raise ValueError("expected a name and `:`")
        _check_name(name, where)
        if name != "metadata" or self._metadata_depth is not None:
            return {name: self._value(name[:100], depth + 1)}
        self._metadata_depth, self._metadata_bytes = depth + 1, 0
        metadata, self._metadata_depth = self._value(name, depth + 1), None
        return {name: metadata}

    def _count_metadata(self, part: Any, depth: int) -> None:
        """Refuses too much before all of it is parsed. Only what is nested counts: a sandbox's labels may be more."""
        if self._metadata_depth is not None and depth > self._metadata_depth:
            self._metadata_bytes += json_size(part) - 1  # A comma stands in place of its two brackets.
            if self._metadata_bytes > MAX_METADATA:
                raise InvalidRequest(TOO_MUCH_METADATA)

    def _scalar(self) -> bytes:
        self._skip(_SPACES)
        start = self._at
        if self._take(b'"'):
            while self._skip(_STRING_PART, PIECE):
                pass
            self._take(b'"')
        else:
            self._skip(_BARE_VALUE)
        return self._text[start : self._at]

    def _take(self, mark: bytes) -> bool:
        self._skip(_SPACES)
        found = self._text.startswith(mark, self._at)
        self._at += found
        return found

    def _skip(self, pattern: re.Pattern[bytes], most: int | None = None) -> bool:
        """Whether there was anything to skip."""
        found = pattern.match(self._text, self._at, self._at + most if most else len(self._text))
        assert found, "every pattern here matches the empty text"
        self._at = found.end()
        return found.end() > found.start()


@cache
def _whole_members() -> re.Pattern[bytes]:
    """Members of an array or an object, each with its comma. It only finds where they end, and checks nothing."""
    enclosed = string = rb'"%s"' % _IN_STRING
    for _ in range(MAX_DEPTH):
        enclosed = rb'%s|[\[{](?>(?:[^"\[\]{}]++|%s)*)[\]}]' % (string, enclosed)
    return re.compile(rb'(?:(?>(?:[^,"\[\]{}]++|%s)*),)*' % enclosed)


def _with_encoded_metadata(item: Any) -> Any:
    """Of an expand's action, or of a batch's item."""
    action = item.get("action", item) if isinstance(item, dict) else None
    if isinstance(action, dict) and isinstance(action.get("metadata"), dict):
        action["metadata"] = EncodedJson(to_json(action["metadata"]))
    return item


def _parse(text: bytes, where: str, depth: int) -> Any:
    value = from_json(text)  # `json.loads` takes longer, and a copy of up to four times the size.
    _check(value, where, depth)
    return value


def _check(value: Any, where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidRequest(_TOO_DEEP)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidRequest(f"{where} is {value}, but numbers must be finite")
    elif isinstance(value, str):
        if "\0" in value:
            raise InvalidRequest(f"{where} {_NOT_TEXT}")
    elif isinstance(value, list):
        if depth == MAX_DEPTH or not _are_finite_numbers(value):
            for item in value:
                _check(item, where, depth + 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_name(name, where)
            _check(item, name[:100], depth + 1)


def _are_finite_numbers(items: list[Any]) -> bool:
    """A shortcut for token ids and log-probabilities, which come by the million."""
    with suppress(TypeError, OverflowError):
        return math.isfinite(sum(items))
    return False


def _check_name(name: str, where: str) -> None:
    if "\0" in name:
        raise InvalidRequest(f"a name in {where} {_NOT_TEXT}")


def _check_size(members: dict[str, Any], where: str) -> None:
    if len(members) > MAX_NAMES:
        raise InvalidRequest(f"{where} has too many names: an object is limited to {MAX_NAMES:,}")
