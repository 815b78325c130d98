"""Which files a build's context leaves out."""

import posixpath
import re

from treesearch.errors import InvalidRequest

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class DockerIgnore:
    """The patterns of a .dockerignore. The last one to match a path, or a folder above it, decides."""

    def __init__(self, text: str = "") -> None:
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        for number, line in enumerate(text.split("\n"), 1):
            if not line.startswith("#") and (pattern := line.strip().removeprefix("!").strip()):
                try:
                    self._rules.append((_compiled(pattern), not line.strip().startswith("!")))
                except re.error:
                    raise InvalidRequest(f".dockerignore, line {number}: {pattern!r} is not a pattern") from None
        self.has_exceptions = not all(ignores for _, ignores in self._rules)

    def __contains__(self, path: str) -> bool:
        return next((ignores for rule, ignores in reversed(self._rules) if rule.fullmatch(path)), False)


def _compiled(pattern: str) -> re.Pattern[str]:
    def translate(token: str) -> str:
        return token if token[0] == "[" and len(token) > 1 else _WILDCARDS.get(token) or re.escape(token[-1])

    tokens = re.findall(r"\*\*/?|\[[^]]+\]|\\?.", posixpath.normpath(pattern).lstrip("/"))
    return re.compile("".join(map(translate, tokens)) + "(/.*)?", re.DOTALL)
