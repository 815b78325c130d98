"""What a patch says."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

BOM = "\ufeff"
FENCES = "```", "~~~"
CUT_OFF = "seems to be cut off; send all of the patch, or correct the counts on its last `@@` line"


class BadPatch(Exception):
    """It cannot be read, or does not fit the files."""


@dataclass
class Hunk:
    lines: list[tuple[str, str]]
    """Each line's sign, and its text with its ending."""
    start: int | None
    counts: tuple[int, int] | None
    """Of old and new lines, as the header has them."""
    heading: str
    after: list[str] = field(default_factory=list)
    """The text between it and the next header."""
    last_ending: str | None = None
    """That of the patch's last line, if it is this hunk's."""

    @cached_property
    def old(self) -> list[str]:
        return [text for sign, text in self.lines if sign != "+"]

    @cached_property
    def new(self) -> list[str]:
        return [text for sign, text in self.lines if sign != "-"]

    @cached_property
    def context(self) -> tuple[int, int]:
        """How many lines stand before its first change, and after its last."""
        changed = [at for at, (sign, _) in enumerate(self.lines) if sign != " "]
        return (changed[0], len(self.lines) - 1 - changed[-1]) if changed else (len(self.lines), 0)

    @property
    def counted(self) -> bool:
        return self.counts == (len(self.old), len(self.new))

    @property
    def lacking(self) -> tuple[int, int]:
        """The old and new lines that the header promises beyond those that are here."""
        old, new = self.counts or (0, 0)
        old, new = old - len(self.old), new - len(self.new)
        return (old, new) if min(old, new) >= 0 else (0, 0)

    @property
    def missing(self) -> tuple[int, int]:
        """Those that it still promised when the patch ended."""
        return self.lacking if self.last_ending is not None else (0, 0)


@dataclass
class FilePatch:
    old: str | None
    new: str | None
    roots: tuple[str, str] | None = None
    """The folders that were compared, where its two names differ only in those."""
    mode: int | None = None
    renames: bool = False
    copies: bool = False
    hunks: list[Hunk] = field(default_factory=list)
    blobs: tuple[str, str] | None = None
    """The starts of git's hashes of the file, before and after."""
    dated: bool = False
    resaved: bool = False
    """The patch was saved with CRLF throughout, so the endings of its lines say nothing."""
    commit: int = 0
    logged: bool = False
    """It is from `git log`, which lists commits in either order."""

    @property
    def name(self) -> str:
        return self.old or self.new or "/dev/null"

    @property
    def moves(self) -> bool:
        return self.renames or self.copies

    def starts_from(self, data: bytes) -> bool:
        return self.blobs is not None and _is_blob(data, self.blobs[0])

    def leads_to(self, data: bytes) -> bool:
        return self.blobs is not None and _is_blob(data, self.blobs[1])


def _is_blob(data: bytes, start: str) -> bool:
    blob = b"blob %d\0%b" % (len(data), data)
    return any(hashlib.new(kind, blob).hexdigest().startswith(start) for kind in ("sha1", "sha256"))
