"""Unified diffs, as git, diff and language models write them."""

import posixpath
import re
from dataclasses import dataclass, field

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_GIT = re.compile(r'diff --git (?:("(?:\\.|[^"])+") (".+")|(\w/(.+)) (\w/\4)|((.+)) (\7)|(.+?) (.+))$')
_BOM = "\ufeff"


class BadPatch(Exception):
    """It cannot be read, or does not fit the files."""


@dataclass
class Hunk:
    start: int | None
    lines: list[tuple[str, str]]
    """Each line's sign, and its text with its ending."""

    @property
    def old(self) -> list[str]:
        return [text for sign, text in self.lines if sign != "+"]


@dataclass
class FilePatch:
    old: str | None
    new: str | None
    mode: int | None = None
    renames: bool = False
    copies: bool = False
    hunks: list[Hunk] = field(default_factory=list)


def parse(text: str) -> list[FilePatch]:
    """Whatever stands around the files, such as prose or code fences, is passed over."""
    if re.search(r"^(@@ |diff --git |\+\+\+ ).*\r\n", text[: text.find("\n@@") + 1] or text, re.MULTILINE):
        text = text.replace("\r\n", "\n")  # The headers too, so this is how the patch was saved.
    lines, at = text.removeprefix(_BOM).removesuffix("\n").split("\n"), 0
    files: list[FilePatch] = []
    in_git_header = False
    while at < len(lines):
        line, at = lines[at], at + 1
        if len(line) < 20_000 and (names := _GIT.match(line)):
            files.append(FilePatch(*_names(*(names[group] for group in (1, 2, 3, 5, 6, 8, 9, 10) if names[group]))))
            in_git_header = True
        elif _starts_file(lines, at - 1):
            if not in_git_header:
                files.append(FilePatch(*_names(line[4:], lines[at][4:])))
            elif not (files[-1].renames or files[-1].copies):
                files[-1].old, files[-1].new = _names(line[4:], lines[at][4:])
            in_git_header, at = False, at + 1
        elif line.startswith("@@"):
            if not files:
                break
            hunk, at = _hunk(lines, at)
            files[-1].hunks.append(hunk)
            in_git_header = False
        elif line.startswith(("GIT binary patch", "Binary files ")):
            raise BadPatch("a patch cannot change binary files; use a `write` action")
        elif in_git_header:
            _read_git_header(files[-1], line)
    if not files:
        raise BadPatch("this is not a unified diff: each file needs `--- old` and `+++ new` lines, then `@@` hunks")
    for file in files:
        if file.old == file.new and not (file.old and (file.hunks or file.mode)):
            raise BadPatch(f"{file.old or '/dev/null'}: the patch names this file, but has no `@@` hunk for it")
    return files


def _starts_file(lines: list[str], at: int) -> bool:
    return [line[:4] for line in lines[at : at + 2]] == ["--- ", "+++ "]


def _read_git_header(file: FilePatch, line: str) -> None:
    if found := re.match(r"(rename|copy) (from|to) (.+)", line):
        file.renames, file.copies = found[1] == "rename", found[1] == "copy"
        setattr(file, "old" if found[2] == "from" else "new", _name(found[3]))
    elif found := re.match(r"(new file mode|deleted file mode|new mode|index \S+) ([0-7]{6})", line):
        if not found[2].startswith("100"):
            raise BadPatch(f"{file.new}: a patch cannot change links or submodules; use a command")
        if found[1].startswith("new"):
            file.mode = int(found[2], 8) & 0o777
        if found[1] == "new file mode":
            file.old = None
        elif found[1] == "deleted file mode":
            file.new = None


def _names(old_text: str, new_text: str) -> tuple[str | None, str | None]:
    old, new = _name(old_text), _name(new_text)
    if (not old or old.startswith("a/")) and (not new or new.startswith("b/")):
        return old and old[2:], new and new[2:]
    if old and new and re.match("[ciow]/", old) and old[0] != new[0] and old[1:] == new[1:]:  # diff.mnemonicPrefix
        return old[2:], new[2:]
    return old, new


def _name(text: str) -> str | None:
    name = text.split("\t")[0].strip()
    if name.startswith('"'):
        try:
            name = name[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()
        except UnicodeError:
            raise BadPatch(f"the name {name} is not UTF-8") from None
    return None if name == "/dev/null" else name if ".." in name else posixpath.normpath(name)


def _hunk(lines: list[str], at: int) -> tuple[Hunk, int]:
    """Models miscount, so a header's counts are believed only where they fit."""
    header = _HUNK.match(lines[at - 1])
    end = header and _counted_end(lines, at, int(header[2] or 1), int(header[3] or 1))
    if not end:
        end = at
        while not _ends_hunk(lines, end):
            end += 1
        while end > at and not lines[end - 1]:
            end -= 1
    for line in lines[end:]:  # Never apply half of a hunk in silence.
        if line.startswith(("@@", "diff ", "--- ", "```")) or line == "-- ":
            break
        if line.startswith(("+", "-")):
            raise BadPatch(f"the hunk at line {at} of the patch has a line that starts with none of ' ', '+' and '-'")
    body: list[tuple[str, str]] = []
    for line in lines[at:end]:
        if not line.startswith("\\"):
            body.append((line[:1] or " ", line[1:] + "\n"))
        elif body:
            body[-1] = body[-1][0], body[-1][1].removesuffix("\n")
    return Hunk(int(header[1]) if header else None, body), end


def _counted_end(lines: list[str], at: int, old: int, new: int) -> int | None:
    while at < len(lines) and lines[at][:1] in " +-\\" and (old > 0 or new > 0 or lines[at].startswith("\\")):
        old, new, at = old - (lines[at][:1] in " -"), new - (lines[at][:1] in " +"), at + 1
    after = next((later for later in range(at, len(lines)) if lines[later]), len(lines))
    return at if old == new == 0 and (_ends_hunk(lines, after) or lines[after] == "-- ") else None


def _ends_hunk(lines: list[str], at: int) -> bool:
    return at == len(lines) or lines[at][:1] not in " +-\\" or _starts_file(lines, at)


def apply(patch: FilePatch, data: bytes) -> bytes:
    text = data.decode(errors="surrogateescape")
    mark = _BOM if text.startswith(_BOM) and not any(_BOM in "".join(hunk.old) for hunk in patch.hunks) else ""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text.removeprefix(mark))
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    placed: list[tuple[int, int, Hunk]] = []
    shift = 0
    for number, hunk in enumerate(patch.hunks, 1):
        size = len(old := hunk.old)
        stated = None if hunk.start is None else hunk.start - bool(size)
        near = stated + shift if stated is not None else len(lines) if not size else placed[-1][1] if placed else 0
        at = _locate(lines, old, near, placed)
        if at is None:
            raise BadPatch(f"{patch.old or patch.new}: hunk {number} does not apply. It expects:\n{''.join(old[:20])}")
        shift = shift if stated is None else at - stated
        placed.append((at, at + size, hunk))
    for start, end, hunk in sorted(placed, key=lambda place: place[:2])[::-1]:
        lines[start:end] = _replacement(lines[start:end], hunk, newline)
    lines[:-1] = [line if line.endswith("\n") else line + newline for line in lines[:-1]]
    return (mark * bool(lines) + "".join(lines)).encode(errors="surrogateescape")


def _locate(lines: list[str], old: list[str], near: int, taken: list[tuple[int, int, Hunk]]) -> int | None:
    """The nearest place that matches, line endings aside; failing that, trailing spaces aside too."""
    if not old:
        return max(0, min(near, len(lines)))
    for ignored in ("\r\n", None):
        have, want = ([line.rstrip(ignored) for line in side] for side in (lines, old))
        for at in sorted((at for at, line in enumerate(have) if line == want[0]), key=lambda at: abs(at - near)):
            if have[at : at + len(want)] == want and all(at >= end or at + len(want) <= s for s, end, _ in taken):
                return at
    return None


def _replacement(found: list[str], hunk: Hunk, newline: str) -> list[str]:
    """Unless the hunk matched to the byte, the file's own line endings win."""
    exact, remaining, result = bool(found) and found == hunk.old, iter(found), []
    for sign, text in hunk.lines:
        if sign == "+":
            result.append(text if exact or (not found and "\r" in text) else re.sub(r"\r?\n", newline, text))
        elif (kept := next(remaining)) and sign == " ":
            result.append(kept)
    if result and found and not found[-1].endswith("\n") and hunk.old[-1].endswith("\n"):
        result[-1] = result[-1].rstrip("\r\n")
    return result
