"""The names of files in a patch's headers."""

import posixpath
import re
from itertools import takewhile

from treesearch.guest.patch.changes import BadPatch

_QUOTED = r'"(?:\\.|[^"\\])+"'
_GIT_NAMES = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<old>{_QUOTED}) (?P<new>.+)",
        rf"(?P<old>.+?) (?P<new>{_QUOTED})",
        r"(?P<old>.+) (?P<new>(?P=old))",
        r"(?P<old>[^/]+/(?P<rest>.+)) (?P<new>[^/]+/(?P=rest))",
        r"(?P<old>a/[^/]+/(?P<rest>.+)) (?P<new>b/[^/]+/(?P=rest))",
        r"(?P<old>a/.+?) (?P<new>b/.+)",
        r"(?P<old>.+?) (?P<new>.+)",
    )
]
_DATE = re.compile(r"\s(?:\d{4}-\d\d-\d\d|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d) \d\d:\d\d:\d\d[-+.:\d ]*$")
_EPOCH = re.compile(r"\s(?:(?:1970-01-01|1969-12-31|Thu Jan  1|Wed Dec 31) \d\d:[0-4][05]:00\b|\(nonexistent\))")
_PREFIXES = re.compile(r"ab|ba|12|21|([ciow])(?!\1)[ciow]")
"""Those of git: plain, reversed and mnemonic."""


def unquoted(text: str) -> str:
    if re.fullmatch(_QUOTED, text):
        try:
            text = text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()
        except UnicodeError:
            raise BadPatch(f"the name {text} is not UTF-8") from None
    if not text or "\0" in text:
        raise BadPatch("a header of the patch names no file; put the file's path after `---` and `+++`")
    return text


def clean(name: str) -> str:
    """`..` stays, since it may follow a link."""
    return name if ".." in name.split("/") else posixpath.normpath(name)


def of_git_line(text: str) -> tuple[str, str] | None:
    found = next(filter(None, (pattern.fullmatch(text) for pattern in _GIT_NAMES)), None)
    return (unquoted(found["old"]), unquoted(found["new"])) if found else None


def of_file_line(text: str) -> str | None:
    """A name that ends in a space is followed by a tab."""
    name = unquoted(text.split("\t")[0].lstrip() if "\t" in text else _DATE.sub("", text).strip())
    return None if name.strip() == "/dev/null" else name


def is_dated(text: str) -> bool:
    return bool(_DATE.search(text))


def is_absent(text: str) -> bool:
    """`diff -N` dates a missing file to 1970."""
    return bool(_EPOCH.search(text))


def unprefixed(old: str | None, new: str | None) -> tuple[str | None, str | None]:
    first, second = old or "a/", new or "b/"
    if first[1:2] == second[1:2] == "/":
        letters = first[0] + second[0]
        if letters == "ab" or (_PREFIXES.fullmatch(letters) and first[1:] == second[1:]):
            old, new = old and old[2:], new and new[2:]
    if old and new and old != new:  # Models give /dev/null a prefix too.
        old, new = (None if re.fullmatch("([ab]/)?/?dev/null", name) else name for name in (old, new))
    return old and clean(old), new and clean(new)


def roots(old: str | None, new: str | None) -> tuple[str, str] | None:
    """What is left of two names without the path that both end in."""
    if not old or not new or old == new:
        return None
    pairs = zip(reversed(old.split("/")), reversed(new.split("/")), strict=False)
    shared = len("/".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return (old[:-shared], new[:-shared]) if shared else None
