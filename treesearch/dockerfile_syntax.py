"""A Dockerfile's instructions, and their words: quotes, escapes, `$NAME`, and `${NAME}` with the shell's modifiers."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from treesearch.errors import InvalidRequest

MAX_INSTRUCTIONS = 2000
MAX_WORD = 1 << 20
_MAX_NESTING = 50
_NAME = re.compile(r"\w+", re.ASCII)
_MODIFIER = re.compile(r":?[-+?]|##?|%%?|(?=\})")
PASSED_OVER = {
    **dict.fromkeys(("LABEL", "MAINTAINER"), "a template keeps no labels"),
    "EXPOSE": "a guest's ports need no declaring",
    "STOPSIGNAL": "a guest is captured and never shut down",
    "HEALTHCHECK": "a build waits only for its `ready` option",
    "ONBUILD": "builds that start from this one will not run it",
}
HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
_SPACED = re.compile(r"""(?<=\s)(<<-?)[ \t]+(?=["']?([\w.-]+))""")

Variables = Mapping[str, str]


@dataclass
class Heredoc:
    name: str
    body: str
    literal: bool


@dataclass
class Instruction:
    line: int
    verb: str
    flags: list[tuple[str, str]]
    text: str
    heredocs: list[Heredoc]
    escape: str

    @property
    def words(self) -> list[str]:
        return split(self.text, self.escape)

    @property
    def argv(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text), list) and all(isinstance(each, str) for each in found):
                return found
        return None

    def expand(self, variables: Variables, word: str) -> str:
        return expand(word, variables, self.escape)

    def arguments(self, build_args: Variables, outer: Variables, variables: Variables) -> dict[str, str]:
        """What an ARG sets. `outer` has those from before the first FROM."""
        values = {}
        for name, equals, default in (word.partition("=") for word in self.words):
            if not name:
                raise InvalidRequest("write ARG NAME, or ARG NAME=DEFAULT")
            value = build_args.get(name, self.expand(variables, default) if equals else outer.get(name))
            if value is not None:
                values[name] = value
        return values


@contextmanager
def blaming(line: int, refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        refusals.append(f"Dockerfile line {line}: {str(error)[:500]}")


def instructions(text: str, refusals: list[str]) -> Iterator[Instruction]:
    """One that cannot be read is left out, and `refusals` gets the reason."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    directive = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*([`\\])", text, re.IGNORECASE)
    escape, lines = directive[1] if directive else "\\", enumerate(text.split("\n"), 1)
    closers = {line.strip() for line in text.split("\n")}
    meant = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for count, (number, line) in enumerate(meant):
        if count == MAX_INSTRUCTIONS:
            refusals.append(f"Dockerfile line {number}: a Dockerfile is limited to {MAX_INSTRUCTIONS} instructions")
            return
        parts = [line]
        while parts[-1].rstrip().endswith(escape):
            parts[-1:] = parts[-1].rstrip()[:-1], next(meant, (0, ""))[1]
        verb, rest = (*"".join(parts).split(None, 1), "", "")[:2]
        verb, flags = verb.upper(), []
        while verb not in PASSED_OVER and (flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", rest)):
            flags.append((flag[1], flag[2] or ""))
            rest = rest[flag.end() :]
        instruction = Instruction(number, verb, flags, rest.strip(), [], escape)
        with blaming(number, refusals):
            if verb in ("RUN", "COPY", "ADD", "ONBUILD") and instruction.argv is None:
                # A shell allows a space before the name. Docker has not always, so such a one may never be closed.
                joined = _SPACED.sub(lambda found: found[1] if found[2] in closers else found[0], rest)
                markers = filter(None, map(HEREDOC.fullmatch, split(joined, escape)))
                instruction.heredocs = [_heredoc(marker, lines) for marker in markers]
            yield instruction


def _heredoc(marker: re.Match[str], lines: Iterator[tuple[int, str]]) -> Heredoc:
    body: list[str] = []
    for _, line in lines:
        if (line := line.lstrip("\t") if marker[1] else line) == marker[3]:
            return Heredoc(marker[3], "".join(body), bool(marker[2]))
        body.append(f"{line}\n")
    raise InvalidRequest(f"the here-document has no closing {marker[3]}, alone on a line with no spaces around it")


def expand(text: str, variables: Variables, escape: str = "\\", quotes: bool = True) -> str:
    """Without `quotes` they are ordinary characters, as in a here-document."""
    return _WordParser(text, variables, escape, quotes).until("", quoted=not quotes)


def split(text: str, escape: str = "\\") -> list[str]:
    """At white space outside quotes and braces. The words are still to be expanded."""
    e = re.escape(escape)
    return re.findall(rf"""(?:{e}.|"(?:{e}.|[^"{e}])*"|'[^']*'|\$\{{[^}}]*\}}|\S)+""", text, re.DOTALL)


class _WordParser:
    def __init__(self, text: str, variables: Variables, escape: str, quotes: bool) -> None:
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
