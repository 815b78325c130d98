"""A Dockerfile's words: quotes, escapes, `$NAME`, and `${NAME}` with the shell's modifiers."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from treesearch.errors import InvalidRequest

MAX_WORD = 1 << 20
_MAX_NESTING = 50
_NAME = re.compile(r"\w+", re.ASCII)
_MODIFIER = re.compile(r":?[-+?]|##?|%%?|(?=\})")


def expand(text: str, variables: Mapping[str, str], escape: str = "\\", quotes: bool = True) -> str:
    """Without `quotes` they are ordinary characters, as in a here-document."""
    return _WordParser(text, variables, escape, quotes).until("", quoted=not quotes)


def split(text: str, escape: str = "\\") -> list[str]:
    """At white space outside quotes and braces. The words are still to be expanded."""
    e = re.escape(escape)
    return re.findall(rf"""(?:{e}.|"(?:{e}.|[^"{e}])*"|'[^']*'|\$\{{[^}}]*\}}|\S)+""", text, re.DOTALL)


class _WordParser:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._at = self._depth = 0

    def until(self, end: str, quoted: bool) -> str:
        parts, size = [], 0
        while (char := self._next()) != end:
            if not char:
                raise InvalidRequest(f"a closing {end} is missing")
            following = self._text[self._at : self._at + 1]
            if char == self._escape and following and (not quoted or following in ("$", end, self._escape)):
                char = self._next()
            elif char == "$":
                char = self._variable()
            elif char == '"' and not quoted:
                char = self.until('"', quoted=True)
            elif char == "'" and not quoted:
                if (close := self._text.find("'", self._at)) < 0:
                    raise InvalidRequest("a closing ' is missing")
                char, self._at = self._text[self._at : close], close + 1
            parts.append(char)
            if (size := size + len(char)) > MAX_WORD:
                raise InvalidRequest(f"a value is limited to {MAX_WORD >> 20} MiB")
        return "".join(parts)

    def _next(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found[0] if found else None

    def _variable(self) -> str:
        if not self._text.startswith("{", self._at):
            return self._variables.get(name, "") if (name := self._take(_NAME)) else "$"
        self._at, self._depth = self._at + 1, self._depth + 1
        name, modifier = self._take(_NAME), self._take(_MODIFIER)
        if not name or modifier is None or self._depth > _MAX_NESTING:
            raise InvalidRequest("write ${NAME}, with at most one of the modifiers :- - :+ + :? ? # ## % %%")
        word, value = self.until("}", quoted=not self._quotes), self._variables.get(name, "")
        self._depth -= 1
        is_set = bool(value) if modifier.startswith(":") else name in self._variables
        if modifier.endswith("?") and not is_set:
            raise InvalidRequest(f"{name}: {word or 'must be set'}")
        if modifier.endswith("-"):
            return value if is_set else word
        if modifier.endswith("+"):
            return word if is_set else ""
        return _trimmed(value, modifier, word) if modifier.startswith(("#", "%")) else value


def _trimmed(value: str, modifier: str, pattern: str) -> str:
    for length in sorted(range(len(value) + 1), reverse=len(modifier) == 2):
        cut = length if modifier[0] == "#" else len(value) - length
        gone, kept = (value[:cut], value[cut:]) if modifier[0] == "#" else (value[cut:], value[:cut])
        if fnmatchcase(gone, pattern):
            return kept
    return value
